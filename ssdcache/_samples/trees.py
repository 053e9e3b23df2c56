"""Which files of a folder tree are samples, in what order and with what labels."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ssdcache._source.base import Listing, plain_name

Subpath = tuple[bytes, ...]  #: the names from the root down


@functools.lru_cache
def matcher(patterns: tuple[str, ...] | None, case_sensitive: bool) -> Callable[[bytes], object]:
    """Match a name against shell patterns as C's fnmatch does: `[^a]` negates, `\\*` is a star."""
    if patterns is None:
        return bool
    plain = (re.sub(r"\\(.)", r"[\1]", pattern.replace("[^", "[!")) for pattern in patterns)
    expression = "|".join(map(fnmatch.translate, plain))
    match = re.compile(expression, 0 if case_sensitive else re.IGNORECASE).match
    # Nearly every name of a dataset has one of these endings, which are far quicker to test.
    endings = [one[1:].encode() for one in patterns if re.fullmatch(r"\*[.a-zA-Z0-9]+", one)]
    usual = (*endings, *(ending.upper() for ending in endings if not case_sensitive))
    return lambda name: name.endswith(usual) or match(name.decode(errors="surrogateescape"))


def patterns(value: str | Sequence[str] | None, name: str) -> tuple[str, ...] | None:
    if value is not None and not value:
        raise ValueError(f"{name} is empty, so no file would match.")
    return (value,) if isinstance(value, str) else value if value is None else tuple(value)


@dataclass(frozen=True)
class Rules:
    """The defaults are those of `Dataset`. A sample's label is the index of its top folder."""

    file_filters: tuple[str, ...] | None = None
    folder_filters: tuple[str, ...] | None = None
    case_sensitive: bool = False
    hidden: bool = False
    root_files: bool = True
    depth: int | None = None
    by_path: bool = False  #: order a class's folders by their joined paths, as torchvision does

    def enters(self, folder: Subpath) -> bool:
        name = plain_name(folder[-1])
        return (
            (self.depth is None or len(folder) <= self.depth)
            and (self.hidden or not name.startswith(b"."))
            and bool(matcher(self.folder_filters, self.case_sensitive)(name))
        )

    def select(self, folder: Subpath, listing: Listing) -> tuple[list[bytes], list[int]]:
        """Return the names, from the root, and the versions of one folder's samples."""
        if not folder and not self.root_files:
            return [], []
        prefix = b"".join(name + b"/" for name in folder)
        matches = matcher(self.file_filters, self.case_sensitive)
        has_steps = b"/" in b"".join(listing.files)
        chosen = [
            index
            for index, name in enumerate(
                map(plain_name, listing.files) if has_steps else listing.files
            )
            if matches(name) and (self.hidden or name[0] != 46)  # a dot
        ]
        versions = [listing.versions[index] for index in chosen] if listing.versions else []
        return [prefix + listing.files[index] for index in chosen], versions

    def classes(self, tree: Mapping[Subpath, bytes]) -> list[bytes]:
        return sorted({plain_name(folder[0]) for folder in tree if len(folder) == 1})

    def samples(self, tree: dict[Subpath, bytes]) -> Iterator[tuple[list[bytes], list[int], int]]:
        """Empty a tree of encoded listings, and yield each folder's names, versions and label."""
        labels: dict[Subpath, int] = {(name,): i for i, name in enumerate(self.classes(tree))}
        spellings: dict[Subpath, list[Subpath]] = {}  # only an object store has several
        for folder in sorted(tree):
            spellings.setdefault(tuple(map(plain_name, folder)), []).append(folder)
        order = sorted(spellings, key=lambda f: (f[:1], (b"/".join(f),) if self.by_path else f))
        # A tree may span mounts, of which only some list versions.
        is_versioned = any(map(Listing.has_versions, tree.values()))
        for folder in order:
            found = [self.select(one, Listing.decode(tree.pop(one))) for one in spellings[folder]]
            names, versions = found[0] if len(found) == 1 else _merged(found)
            unknown = [0] * len(names) if is_versioned else []
            yield names, versions or unknown, labels.get(folder[:1], -1)


def _merged(found: list[tuple[list[bytes], list[int]]]) -> tuple[list[bytes], list[int]]:
    files = sorted((plain_name(name), name, one) for some in found for name, one in zip(*some))
    return [name for _, name, _ in files], [version for _, _, version in files]
