"""ssdcache in DALI pipelines. DALI itself is imported only when a reader is called."""

from ssdcache.dali import readers
from ssdcache.dali._pipeline import batch_names, reader
from ssdcache.dali._source import Source

__all__ = ["Source", "batch_names", "reader", "readers"]
