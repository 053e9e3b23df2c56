"""The filler: it caches the files that a job reads from the source's own descriptors.

Readers never wait for it, and learn what it has done from the index alone.
"""
