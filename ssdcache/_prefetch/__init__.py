"""Fetching ahead of need: the helper process, its client, and `warm`."""
