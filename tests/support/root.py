"""What cannot run without root is skipped. CI runs as root."""

import os
import unittest


def need_root(what):
    if os.geteuid():
        raise unittest.SkipTest(f"needs root, for {what}")  # benchmarks do without pytest
