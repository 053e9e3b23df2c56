"""What a drop-in reads for a batch, and what it makes of the bytes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdcache._dataset import Dataset, samples_of
from ssdcache._fetch.ref import Ref
from ssdcache._order.permutation import Indices
from ssdcache._samples.resolver import Resolver
from ssdcache._store.packs import Bytes
from ssdcache.dali._npy import view_of
from ssdcache.dali._source_info import Spelling


class Contents:
    """The outputs that come from the source. A *piece* is one sample of one of them."""

    #: For each output, the type that its bytes are taken as, or None if it is ready as it is.
    types: Sequence[np.dtype[Any] | None] = (None,)
    is_plain = True  #: `arrays` changes nothing

    def pieces(self, indices: Indices, resolver: Resolver) -> tuple[Sequence[Ref | None], bytes]:
        """Return each piece's Ref, one output after another, and each one's `source_info`."""
        raise NotImplementedError

    def arrays(self, indices: Indices, pieces: list[Bytes]) -> list[NDArray[Any]]:
        return pieces


class Files(Contents):
    def __init__(self, data: Dataset, spelling: Spelling) -> None:
        self._samples, self._spelling = samples_of(data), spelling

    def pieces(self, indices: Indices, resolver: Resolver) -> tuple[Sequence[Ref | None], bytes]:
        names, refs = self._samples.named_refs(indices, resolver)
        return refs, self._spelling.joined(indices, names)


class Arrays(Files):
    is_plain = False

    def arrays(self, indices: Indices, pieces: list[Bytes]) -> list[NDArray[Any]]:
        arrays: list[NDArray[Any]] = []
        try:
            for piece in pieces:
                array = view_of(piece)
                if arrays and (array.dtype != arrays[0].dtype or array.ndim != arrays[0].ndim):
                    raise ValueError(
                        f"it is {array.ndim}-D {array.dtype}, but {self._samples.name(indices[0])} "
                        f"in the same batch is {arrays[0].ndim}-D {arrays[0].dtype}"
                    )
                arrays.append(array)
        except ValueError as error:
            path = self._samples.path(indices[len(arrays)])
            raise ValueError(f"Cannot read {path}: {error}.") from None
        return arrays
