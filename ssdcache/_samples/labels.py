"""Turning text labels into classes. Spellings that look the same are one class."""

import re
import unicodedata
from collections.abc import Sequence

# The soft hyphen, zero-width spaces and marks of direction. Joiners stay, since they shape letters.
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


def as_seen(text: str) -> str:
    """Return a text with its accents composed, nothing invisible, and single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split()) or text


def numbered(texts: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return the classes of some different texts, in sorted order, and the number of each text.

    A class that is spelled in only one way keeps that spelling.
    """
    looks, spellings = list(map(as_seen, texts)), dict[str, str]()
    for look, text in zip(looks, texts):
        spellings[look] = look if look in spellings else text
    classes = sorted(spellings.values())
    numbers = {text: number for number, text in enumerate(classes)}
    return classes, [numbers[spellings[look]] for look in looks]
