"""The one place where the source meets the store."""
