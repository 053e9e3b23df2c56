"""Locations: an absolute path or a URL, as bytes, to which a folder's names can be appended."""

import os
import re
import sys
from urllib.parse import quote_from_bytes

_CHAIN = b"\x1f"  # a chained URL is kept as: what precedes its path, what follows, then the path
_URL = re.compile(rb"(?:\w+::)*[A-Za-z][\w+.-]*://")
_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\n]*)\?[^\s'\"]*")

AnyPath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


# The C locale says ASCII, but the names on disks and servers are UTF-8 all the same.
_ENCODING = sys.getfilesystemencoding().replace("ascii", "utf-8")


def encoded(path: AnyPath) -> bytes:
    """Like `os.fsencode`, but a name that the locale cannot spell becomes UTF-8."""
    try:
        return os.fsencode(path)
    except UnicodeEncodeError:
        return str(os.fspath(path)).encode("utf-8", "surrogateescape")


def decoded(location: bytes) -> str:
    """Return the text of a URL, for its client. For a mount's path, use `os.fsdecode`."""
    return location.decode(_ENCODING, "surrogateescape")


def is_url(location: bytes) -> bool:
    return not location.startswith(b"/")


def is_absolute(name: bytes) -> bool:
    return name.startswith(b"/") or bool(_URL.match(name))


def location_of(path: AnyPath) -> bytes:
    """Return the location of a path or URL as a user gives it. Links are not resolved."""
    text = encoded(path).removeprefix(b"ssdcache::")
    if not text or b"\0" in text:
        raise ValueError(f"{path!r} is not a path or a URL.")
    text = text.removeprefix(b"file://").removeprefix(b"local://")
    if text.startswith(b"/"):
        return text
    if not (match := _URL.match(text)):
        return os.path.join(os.getcwdb(), os.path.expanduser(text))
    before, chained, _ = match[0].rpartition(b"::")
    start = len(before + chained)
    after = re.search(rb"::(?:\w+::)*(?:\w+://|/)", text[start:])
    if not (chained or after):
        return text
    end = start + after.start() if after else len(text)
    return _CHAIN.join((text[:start], text[end:], text[start:end]))


def as_folder(location: bytes) -> bytes:
    return location if location.endswith(b"/") else location + b"/"


def parent(location: bytes) -> bytes:
    return location[: location.rfind(b"/") + 1]


def join(folder: bytes, name: bytes) -> bytes:
    return folder + (quote_from_bytes(name).encode() if folder.startswith(b"http") else name)


def url_of(location: bytes) -> str:
    if is_url(location) and location.count(_CHAIN) >= 2:
        before, after, path = location.split(_CHAIN, 2)
        location = before + path + after
    return decoded(location)


def redact(text: str) -> str:
    """Remove the passwords and signed queries of any URLs in a text."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def holds_secret(data: bytes) -> bool:
    """Tell whether some text has a URL with a password or a query, which may be a signature."""
    return b"://" in data and bool(re.search(rb"://[^/\s\0]*@|https?://[^\s\0?]*\?", data))


def public_name(location: bytes) -> bytes:
    """Return a location in a form that may be written to the disk."""
    return os.fsencode(redact(os.fsdecode(location))) if is_url(location) else location


def show_folder(folder: bytes) -> str:
    return show(folder).removesuffix("/") or "/"


def show(location: bytes) -> str:
    return redact(url_of(location)) if is_url(location) else os.fsdecode(location)
