"""Connecting to the server of a URL."""

import os
from collections.abc import Mapping
from typing import Any

import fsspec.asyn

from ssdcache._base.location import decoded, url_of
from ssdcache._source.base import Backend
from ssdcache._source.generic import Generic
from ssdcache._source.hub import Hub
from ssdcache._source.s3 import S3
from ssdcache._source.web import Http

os.register_at_fork(after_in_child=fsspec.asyn.reset_lock)  # its own hook clears the wrong name


def connect(location: bytes, options: Mapping[str, Any], connections: int) -> Backend:
    url = url_of(location)
    protocol = url.partition("://")[0] if url == decoded(location) else "chained"
    if protocol in ("s3", "s3a"):
        return S3(url, options, connections)
    if protocol in ("http", "https"):
        return Http(url, options, connections)
    if protocol == "hf":
        return Hub(url, options)
    return Generic(url, options)
