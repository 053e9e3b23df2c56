"""Reading the slow storage. Knows no cache."""
