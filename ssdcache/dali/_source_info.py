"""The `source_info` of a sample: its name as the native reader spells it.

People take labels from it, and DALI's decoder keys its cache by it.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ssdcache._base.location import AnyPath
from ssdcache._dataset import Dataset, samples_of
from ssdcache._order.permutation import Indices
from ssdcache._samples import listfile
from ssdcache._samples.table import Format


class Spelling(NamedTuple):
    """How to get back from a dataset's names, which are tidied, to the names as they were given."""

    prefix: bytes = b""  #: what every name began with
    in_root: bytes = b""  #: what goes before a file that lies directly in the root
    verbatim: Sequence[bytes] = ()  #: every name, if no prefix describes them

    @classmethod
    def of(
        cls, data: Dataset, file_list: AnyPath | None, files: list[AnyPath] | None, form: Format
    ) -> "Spelling":
        if files is not None:
            if _may_be_tidied(b"\n".join(map(os.fsencode, files))):
                return cls._from(data, lambda: map(os.fsencode, files))
        elif file_list:
            with data.cache.open(file_list) as file:
                blocks = iter(lambda: file.read(1 << 20) + file.readline(), b"")
                is_plain = not any(map(_may_be_tidied, blocks))
            if not is_plain:
                return cls._from(data, lambda: _names_in(data, file_list, form))
        return cls()

    @classmethod
    def _from(cls, data: Dataset, given: Callable[[], Iterable[bytes]]) -> "Spelling":
        def pairs() -> Iterator[tuple[bytes, bytes]]:
            for name, spelt in zip(map(samples_of(data).manifest.name, range(len(data))), given()):
                yield name, spelt if _may_be_tidied(spelt) else name

        name, spelt = next(pairs())
        prefix = spelt.removesuffix(name)
        if all(prefix + name == spelt for name, spelt in pairs()):
            return cls(prefix)
        return cls(verbatim=[spelt for _, spelt in pairs()])

    def joined(self, indices: Indices, names: list[bytes]) -> bytes:
        """Return the texts for a batch, each ended by a NUL."""
        if self.verbatim:
            names = [self.verbatim[index] for index in indices.tolist()]
        elif self.in_root:
            names = [name if b"/" in name else self.in_root + name for name in names]
        return self.prefix + (b"\0" + self.prefix).join(names) + b"\0"


def _may_be_tidied(lines: bytes) -> bool:
    starts_at_root = lines.removeprefix(b"\xef\xbb\xbf").startswith(b"/")
    return starts_at_root or b"\n/" in lines or b"./" in lines or b"//" in lines


def _names_in(data: Dataset, file_list: AnyPath, form: Format) -> Iterator[bytes]:
    with data.cache.open(file_list) as file:
        for names, _ in listfile.ListFile(file, os.fsdecode(file_list), form).rows(lambda _: False):
            yield from listfile.encode(names)
