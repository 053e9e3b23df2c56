"""Telling a tar's end marker from damage.

The marker is nothing but zeros, and so is a hole, or what a download has yet to fill. A tar has no
count of its members either. So the marker is believed only if what follows it could be padding.
"""

from ssdcache._source.archives.headers import BLOCK, Parser, first_header
from ssdcache._source.archives.members import ArchiveError

_MARKER = 2 * BLOCK
_USUAL_RECORD = 20 * BLOCK
#: `tar --concatenate` keeps the marker and padding of the last part, and adds its own.
USUAL_ENDING = 2 * (_USUAL_RECORD + BLOCK)
#: What `tar -b` is usually given. Some record size would explain any run of zeros.
_OTHER_RECORDS = [blocks * BLOCK for blocks in (100, 126, 1000, *(64 << n for n in range(8)))]
_READ_AT_ONCE = 512 << 10


def could_be_padding(length: int, size: int) -> bool:
    """Tell whether a tar of some size may have this many bytes after its last member."""
    return length <= USUAL_ENDING or any(
        size % record == 0 and length < record + _MARKER for record in _OTHER_RECORDS
    )


def check_the_end(parser: Parser, start: int, position: int, end: int) -> None:
    """Refuse to lose members. The tar lies from `start` to `end`, with zeros at `position`."""
    first = parser.peek(position, min(USUAL_ENDING, end - position))
    last = parser.peek(at := max(position, end - USUAL_ENDING), end - at)
    is_short = end - position <= USUAL_ENDING
    if is_short and first_header(first) is None and any(last[-_MARKER:]):
        return  # the format lets a writer leave anything there. The rest of a tar ends in zeros
    if not (any(first) or any(last)):
        if not could_be_padding(end - position, end - start):
            raise ArchiveError(
                f"The tar has no member after byte {position:,} of {end:,}, only zeros, as when a "
                "download has not finished. Copy or download it again. If it is whole, pack it "
                "again without --blocking-factor"
            )
        between = range(position + len(first), at, _READ_AT_ONCE)
        pieces = (parser.peek(one, min(_READ_AT_ONCE, at - one)) for one in between)
        if all(piece.count(0) == len(piece) for piece in pieces):
            return
    raise ArchiveError(
        f"The tar has zeros in place of a header at byte {position:,} of {end:,}, but more "
        "follows. If it has a hole, copy or download it again. If it was joined from parts, "
        "add them one at a time with tar --concatenate"
    )
