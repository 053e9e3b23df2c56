"""Values as people type them in shells and config files."""

import re
from fractions import Fraction

_SWITCHES = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_NUMBER = r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*"


def _word(value: object) -> str:
    return str(value).strip().lower()


def switch(value: object, name: str) -> bool:
    try:
        return _SWITCHES[_word(value)]
    except KeyError:
        raise ValueError(
            f"{name} is {value!r}; use true, on, yes or 1, or false, off, no or 0."
        ) from None


def count(value: object, name: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]*", _word(value)):
        raise ValueError(f"{name} is {value!r}; use a whole number, 1 or more.")
    return int(_word(value))


def size(value: object, name: str) -> int:
    """Return bytes. As for GNU tools, `G` and `GiB` are powers of 1024 and `GB` of 1000."""
    if match := re.fullmatch(_NUMBER + r"(?:([kmgtp])(i?b?)|b?)", _word(value)):
        number, prefix, ending = match.groups()
        power = "kmgtp".index(prefix) + 1 if prefix else 0
        if total := int(Fraction(number) * (1000 if ending == "b" else 1024) ** power):
            return total
    raise ValueError(f"{name} is {value!r}; use a size above zero, such as 500G, 1.5TiB or 4096.")


def size_or_share(value: object, name: str) -> int | float:
    """Return bytes as an int, or a percentage as a float between 0 and 1."""
    if match := re.fullmatch(_NUMBER + "%", _word(value)):
        if not 0 < float(match[1]) <= 100:
            raise ValueError(f"{name} is {value!r}; a percentage is above 0 and at most 100.")
        return float(match[1]) / 100
    return size(value, name)


def seconds(value: object, name: str) -> float:
    if match := re.fullmatch(_NUMBER + "([smhdw]?)", _word(value)):
        return float(match[1]) * _SECONDS[match[2]]
    raise ValueError(f"{name} is {value!r}; use seconds, or a time such as 90s, 10m, 12h or 7d.")
