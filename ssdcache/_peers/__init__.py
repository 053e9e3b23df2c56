"""The node server, by which a job's nodes share their caches. Only the helper imports this."""
