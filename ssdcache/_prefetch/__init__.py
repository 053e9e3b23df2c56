"""Fetching ahead of need: the helper process, its client, and `warm`.

The helper hears of each reader's position over a Unix socket, and keeps a *feed* for it, a bounded
number of bytes ahead. A run whose environment has changed gets a new helper, since credentials may
have too. With eight cores or more for a rank, the helper forks into two to four *lanes*, because
its Python threads share one core.
"""
