"""The name of every file in a cache folder. docs/format.md says what each one holds."""

import os
import secrets

FORMAT_VERSION = 1

PACKS, OVERFLOW, LISTS, RUNS = SUBFOLDERS = ("packs", "stream", "lists", "runs")
INDEX, LOCK, USAGE, THROTTLE, CATALOG = "index", "lock", "usage", "throttle", "catalog"
RECORD, PINS, ROOTS = "json", "pins", "roots"  #: the endings of a run's files

ID_MARK = 1 << 60  #: set in every id, so that its 16 hex digits start with a 1
_BORROWED, _BORROWED_BITS = 0x1B0BB, 44  # how a borrowed pack's id starts, and what follows that
_ID_DIGITS = 16
_LONGEST_SUFFIX = 32  # two of them still leave a legal file name
_STANDALONE = "-file"


def new_id(borrowed: bool = False) -> int:
    """Return a number that names a pack or a run, and is its byte in the lock file."""
    if borrowed:
        return _BORROWED << _BORROWED_BITS | secrets.randbits(_BORROWED_BITS)
    number = secrets.randbits(60) | ID_MARK
    return new_id() if is_borrowed(number) else number


def is_borrowed(pack: int) -> bool:
    """Tell whether a pack or standalone file holds copies of what is kept elsewhere in the job."""
    return pack >> _BORROWED_BITS == _BORROWED


def id_of(path: str) -> int:
    """Return the id that a file's name starts with, or 0 if we did not name it."""
    name = path.rpartition("/")[2]
    try:
        return int(name[:_ID_DIGITS], 16) if name.startswith("1") else 0
    except ValueError:
        return 0


def user_folder(uid: int) -> str:
    return f"ssdcache-v{FORMAT_VERSION}-{uid}"


def pack(number: int) -> str:
    return f"{PACKS}/{number:016x}.pack"


def overflow_pack(number: int) -> str:
    return f"{OVERFLOW}/{number:016x}.pack"


def names(number: int) -> str:
    return f"{PACKS}/{number:016x}.names"


def open_names(number: int) -> str:
    """What `names` is called while its pack is being written."""
    return f"{PACKS}/{number:016x}.open"


def standalone(number: int, source_name: bytes) -> str:
    """It ends as its source's name does, since libraries pick a decoder by that."""
    endings = source_name.rpartition(b"/")[2].split(b".")[1:][-2:]
    suffix = b"".join(b"." + ending for ending in endings if len(ending) <= _LONGEST_SUFFIX)
    return f"{PACKS}/{number:016x}{_STANDALONE}{os.fsdecode(suffix)}"


def is_standalone(path: str) -> bool:
    return path.startswith(_STANDALONE, len(PACKS) + 1 + _ID_DIGITS)


def manifest(number: int) -> str:
    return f"{LISTS}/{number:016x}.manifest"


def draft(number: int) -> str:
    """An index or a manifest that is being written."""
    return f"{LISTS}/{number:016x}.new"


def run_file(run: int, ending: str) -> str:
    return f"{RUNS}/{run:016x}.{ending}"


def run_draft(run: int) -> str:
    return run_file(run, f"{RECORD}.new")
