"""The filler: it caches the files that a job reads from the source's own descriptors.

On one node, readers never wait for it, and learn what it has done from the index alone. In a job
of several nodes it is also their way to the others.
"""
