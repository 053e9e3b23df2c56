"""The members of WebDataset samples, dealt to outputs as `fn.readers.webdataset` deals them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdcache._base.location import AnyPath, public_name, show
from ssdcache._dataset import Indexed, samples_of
from ssdcache._fetch.ref import Ref, TarMembers
from ssdcache._order.permutation import Indices
from ssdcache._samples.resolver import Resolver
from ssdcache._samples.shards import Mask
from ssdcache._source.archives.members import MemberKind
from ssdcache.dali._contents import Contents

_MISSING = -1
_CHECKED_AT_ONCE = 1 << 16
_TYPES = "UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FLOAT16 FLOAT FLOAT64"


@dataclass(frozen=True)
class Outputs:
    """Which extensions each output takes. It picks the members that a manifest keeps."""

    extensions: tuple[tuple[bytes, ...], ...]
    is_case_sensitive: bool
    skips: bool  #: a sample that lacks a member is left out

    @classmethod
    def of(cls, ext: Sequence[str], is_case_sensitive: bool, skips: bool) -> "Outputs":
        if not ext:
            raise ValueError("Name at least one extension in ext.")
        texts = [os.fsencode(one) if is_case_sensitive else os.fsencode(one).lower() for one in ext]
        return cls(tuple(tuple(text.split(b";")) for text in texts), is_case_sensitive, skips)

    def __call__(
        self, extensions: Sequence[bytes], kinds: Indices, firsts: Indices
    ) -> tuple[Mask, Mask]:
        chosen = self.chosen(extensions, kinds, np.diff(firsts))
        members = np.zeros(len(kinds), bool)
        members[chosen[chosen != _MISSING]] = True
        return members, _is_full(chosen) | (not self.skips)

    def chosen(self, extensions: Sequence[bytes], kinds: Indices, counts: Indices) -> Indices:
        """Return, for each output and sample, the first of its members that matches."""
        texts = extensions if self.is_case_sensitive else [text.lower() for text in extensions]
        owners = np.repeat(np.arange(len(counts)), counts)
        chosen = np.full((len(self.extensions), len(counts)), _MISSING)
        for places, wanted in zip(chosen, self.extensions):
            matches = np.flatnonzero(np.array([text in wanted for text in texts], bool)[kinds])
            firsts = matches[np.diff(owners[matches], prepend=-1) > 0]
            places[owners[firsts]] = firsts
        return chosen


def _is_full(chosen: Indices) -> Mask:
    """As in DALI, a member that goes to two outputs fills only one."""
    return np.asarray((np.diff(np.sort(chosen, 0), axis=0, prepend=_MISSING) > 0).all(0))


def numpy_types(dtypes: Sequence[Any] | None, count: int) -> list[np.dtype[Any]]:
    from nvidia.dali import types

    dtypes = [types.UINT8] * count if dtypes is None else dtypes
    if len(dtypes) != count:
        raise ValueError(f"There are {count} extensions but {len(dtypes)} dtypes.")
    if not set(dtypes) <= {getattr(types, name) for name in _TYPES.split()}:
        raise ValueError(f"dtypes are {dtypes}; use DALI's types {_TYPES.replace(' ', ', ')}.")
    return [np.dtype(types.to_numpy_type(one)) for one in dtypes]


class Components(Contents):
    """One member of each sample for each output. Its `source_info` is `tar:offset:member`."""

    types: Sequence[np.dtype[Any]]

    def __init__(
        self, data: Indexed, outputs: Outputs, types: Sequence[np.dtype[Any]], paths: list[AnyPath]
    ) -> None:
        self._samples, self._outputs, self.types = samples_of(data), outputs, types
        archives = self._samples.manifest.archives
        is_literal = len(paths) == len(archives) and all(
            os.path.basename(os.fsencode(path)) and not set(os.fsencode(path)) & set(b"*?[{")
            for path in paths
        )
        self._paths = [os.fsencode(path) for path in paths] if is_literal else None

    def check(self, must_be_full: bool) -> None:
        """Refuse at once what would otherwise fail in the middle of an epoch."""
        manifest, widths = self._samples.manifest, [[one.itemsize] for one in self.types]
        is_needed = must_be_full or max(widths) > [1]
        for start in range(0, len(manifest) * is_needed, _CHECKED_AT_ONCE):
            indices = np.arange(start, min(start + _CHECKED_AT_ONCE, len(manifest)))
            members, chosen = self._chosen(indices)
            if must_be_full and not (is_full := _is_full(chosen)).all():
                raise ValueError(
                    f"{self._sample(indices[is_full.argmin()])} lacks a member for one of ext. "
                    'Pass missing_component_behavior="skip" or "empty" to go on without it.'
                )
            if len(odd := np.argwhere(np.append(members["size"], 0)[chosen] % widths)):
                output, sample = odd[0]
                size = members["size"][chosen[output, sample]]
                raise ValueError(
                    f"{self._sample(indices[sample])} has {size} bytes for output {output}, "
                    f"which is no whole number of {self.types[output]}."
                )

    def pieces(self, indices: Indices, resolver: Resolver) -> tuple[Sequence[Ref | None], bytes]:
        samples, (members, chosen) = self._samples, self._chosen(indices)
        archives, places = samples.archives(resolver), chosen.ravel().tolist()

        def refs() -> list[Any]:
            padded = [*samples.stored_refs(indices, archives), None]  # where _MISSING leads
            return [padded[place] for place in places]

        own = members.take(places) if len(members) else np.zeros(len(places), members.dtype)
        numbers, sizes, kinds = own["archive"].tolist(), own["size"], own["kind"]
        starts = (own["offset"] + (own["length"] - sizes) * (kinds < MemberKind.DEFLATED)).tolist()
        tars = {
            n: self._paths[n] if self._paths else public_name(archives[n][0]) for n in {*numbers}
        }
        keys, extensions = (
            samples.manifest.names(indices) * len(chosen),
            samples.manifest.extensions,
        )
        fields = zip(places, numbers, starts, keys, own["extension"].tolist())
        names = [
            b"\0" if place == _MISSING else b"%s:%d:%s.%s\0" % (tars[n], at, key, extensions[kind])
            for place, n, at, key, kind in fields
        ]
        if _MISSING in places or (kinds != MemberKind.TAR).any():
            return refs(), b"".join(names)
        return TarMembers([archives[n] for n in numbers], starts, sizes.tolist(), refs), b"".join(
            names
        )

    def _chosen(self, indices: Indices) -> tuple[NDArray[Any], Indices]:
        manifest = self._samples.manifest
        members, counts = manifest.members[manifest.member_rows(indices)], manifest.member_counts
        return members, self._outputs.chosen(
            manifest.extensions, members["extension"], counts(indices)
        )

    def _sample(self, index: int) -> str:
        manifest = self._samples.manifest
        shard = show(manifest.archives[manifest.labels[index]].location)
        return f"The sample {self._samples.name(index)!r} in {shard}"


def counts_by_shard(data: Indexed) -> list[int]:
    manifest = samples_of(data).manifest
    counts: list[int] = np.bincount(manifest.labels, minlength=len(manifest.archives)).tolist()
    return counts
