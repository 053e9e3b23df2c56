"""Fetching and checking, in the helper, the neighbours of files that nobody announced."""
