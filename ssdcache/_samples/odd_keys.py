"""Names in a list with `//` or `./`. In a path those do nothing, but in a key they are letters."""

import contextlib

from ssdcache._source.base import Stat
from ssdcache._source.source import Backends, is_silence, retrying


def without_idle_steps(name: bytes) -> bytes:
    return b"/".join(part for part in name.split(b"/") if part not in (b"", b"."))


class OddKeys:
    """Asks the source about the first name of each shape, and takes the rest to be like it."""

    def __init__(self, backends: Backends) -> None:
        self._backends = backends
        self._are_keys: dict[tuple[bool, ...], bool] = {}

    def meant(self, root: bytes, name: bytes) -> bytes | None:
        """Return the key under a URL that a name stands for, unless tidying it gives that."""
        shape = (name[:1] == b"/", name[:2] == b"./", b"//" in name, b"/./" in name)
        if not any(shape) or root.startswith(b"http"):
            return None
        if shape not in self._are_keys:
            # A source that has both as one file has real folders, or tidies names by itself.
            found = self._stat(root + name)
            tidy = root + without_idle_steps(name)
            self._are_keys[shape] = found is not None and found != self._stat(tidy)
        if self._are_keys[shape]:
            return name
        return self.meant(root, name[2:].lstrip(b"/")) if name[:2] == b"./" else None

    def _stat(self, location: bytes) -> Stat | None:
        with contextlib.suppress(OSError):
            return retrying(
                location,
                lambda: self._backends.backend(location).read(location, lambda _: False, True)[0],
                lambda _, error: not is_silence(error),
            )
        return None
