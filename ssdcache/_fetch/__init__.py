"""The one way from a miss to its bytes: what to ask for, claiming it, and committing the reply."""
