"""Finding and reading the members of tar and zip archives, given only ranges of their bytes."""
