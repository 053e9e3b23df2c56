"""WebDataset's rule: adjacent files whose paths agree up to the name's first dot are one sample."""

import re
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ssdcache._source.archives.members import MemberKind, Members

_METADATA = re.compile(rb"\0__[^/\0]*__(?=[/\0])")  # also a zip's __MACOSX, by its hidden names
_NOT_FILES = [MemberKind.FOLDER, MemberKind.SYMLINK, MemberKind.DANGLING]
_COMPARED_AT_ONCE = 1 << 22  # bytes


class Groups(NamedTuple):
    rows: NDArray[np.int64]  #: the members that belong to a sample
    firsts: NDArray[np.int64]  #: the place among those at which each sample starts
    dots: NDArray[np.int64]  #: for each of those, where its key ends in the joined names


def group(members: Members) -> Groups:
    """Find the samples. Links, hidden files and files without an extension belong to none."""
    own, bounds = members.rows[: members.own], members.starts[: members.own + 1]
    starts, ends = bounds[:-1], bounds[1:] - 1
    text = np.frombuffer(members.joined, np.uint8)
    slashes = np.append(-1, np.flatnonzero(text == ord("/")))
    names = np.maximum(starts, slashes[slashes.searchsorted(ends) - 1] + 1)
    dots = np.append(np.flatnonzero(text == ord(".")), len(text))
    dots = dots[dots.searchsorted(names)]
    is_part = (names < dots) & (dots < ends) & ~own["is_link"]
    for kind in _NOT_FILES:
        is_part &= own["kind"] != kind
    if b"__" in members.joined:
        found = [match.start() for match in _METADATA.finditer(b"\0" + members.joined)]
        is_part &= ~np.isin(starts, found)
    rows = np.flatnonzero(is_part)
    firsts = np.flatnonzero(_differs(text, starts[rows], (dots - starts)[rows]))
    return Groups(rows, firsts, dots[rows])


def _differs(
    text: NDArray[np.uint8], starts: NDArray[np.int64], lengths: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Tell which of some pieces of a text differ from the piece before."""
    differs = np.ones(len(starts), bool)
    width = int(lengths.max(initial=0)) + 1
    windows = sliding_window_view(np.append(text, np.zeros(width, np.uint8)), width)
    step = _COMPARED_AT_ONCE // width
    for first in range(1, len(starts), step):
        pieces = windows[starts[first - 1 : first + step]]
        unequal = pieces[1:] != pieces[:-1]
        unequal[:, -1] = True
        own = slice(first, first + step)
        differs[own] = unequal.argmax(axis=1) < lengths[own]
    differs[1:] |= lengths[1:] != lengths[:-1]
    return differs
