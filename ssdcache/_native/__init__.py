"""The C extension, if it was built and is wanted. Every caller has the same loop in Python."""

import os
from typing import TYPE_CHECKING

SWITCH = "SSDCACHE_NATIVE"  #: set to 0 for the Python path

try:
    from ssdcache._native import _loops as loops
except ImportError:  # there was no compiler at installation, or xxhash hides its C functions
    IS_BUILT = False
    if not TYPE_CHECKING:
        loops = None
else:
    IS_BUILT = True

IS_USED = IS_BUILT and os.environ.get(SWITCH) != "0"

__all__ = ["IS_BUILT", "IS_USED", "SWITCH", "loops"]
