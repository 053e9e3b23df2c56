"""Run by every Python of a command, which finds this folder first on PYTHONPATH.

That may be any Python, however old, so this file keeps to what they all understand.
"""

import os
import sys

_here, _this = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop("sitecustomize", None)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
try:
    __import__("sitecustomize")  # the site's own, which this one hides
except ImportError as _error:
    if "sitecustomize" not in str(_error):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this or sys)
    try:
        from ssdcache._enable import start_from_environment
    except (ImportError, SyntaxError, TypeError) as _error:  # the last two if it is too old
        if os.environ.pop("SSDCACHE_JOB", None):  # so that its children do not warn again
            _warning = "ssdcache: %s runs uncached, since it cannot import ssdcache (%s).\n"
            sys.stderr.write(_warning % (sys.executable, _error))
    else:
        start_from_environment()
