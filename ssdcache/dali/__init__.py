"""ssdcache in DALI pipelines. DALI itself is imported only when a reader is called.

The drop-ins are an endless external source, plus overrides that let DALI's iterators see a reader.
Whatever must equal the native reader's comes from one that runs on stand-in files. With a DALI
whose memory layout `_versions.py` does not know, a batch goes sample by sample, and a worker's is
copied twice more.
"""

from ssdcache.dali import readers
from ssdcache.dali._pipeline import batch_names, reader
from ssdcache.dali._source import Source

__all__ = ["Source", "batch_names", "reader", "readers"]
