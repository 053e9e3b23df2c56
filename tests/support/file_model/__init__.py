"""Generated file operations: `programs` draws them, and `steps` performs them."""
