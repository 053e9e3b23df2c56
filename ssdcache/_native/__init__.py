"""The C extension, if it was built and is wanted. Every caller has the same loop in Python.

It holds the loops that would run once for each file: index rows, copying hits, DALI's
`source_info`, and threads without the GIL that read or check files and members on a mount. The C
takes only the usual case; Python alone retries and words errors.
"""

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ssdcache._base import parse

SWITCH = "SSDCACHE_NATIVE"  #: turn it off for the Python path
_NOT_BUILT = "it was not built. Install ssdcache again with a C compiler and Python's headers"
_NEEDS_THE_GIL = "it needs the GIL, which this Python runs without"

# The C relies on the GIL, so importing it would turn that on for the whole of the user's program.
WHY_MISSING = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else _NEEDS_THE_GIL
if not WHY_MISSING:
    try:
        from ssdcache._native import _loops as loops
    except ImportError as error:
        WHY_MISSING = str(error) if find_spec(f"{__name__}._loops") else _NOT_BUILT
if WHY_MISSING and not TYPE_CHECKING:
    loops = None

IS_USED = parse.switch(os.environ.get(SWITCH, "").strip() or "on", SWITCH) and not WHY_MISSING

__all__ = ["IS_USED", "SWITCH", "WHY_MISSING", "loops"]
