"""torchvision's ImageFolder, through the cache and without torchvision."""

import functools
import io
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch.utils.data
from PIL import Image

from ssdcache._base.location import AnyPath
from ssdcache._cache import Cache
from ssdcache._dataset import Dataset
from ssdcache._source.table import Format
from ssdcache._source.trees import Rules
from ssdcache._store.manifest import Manifest
from ssdcache._store.packs import Bytes, Packs

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


class _Samples(Sequence[tuple[str, int]]):
    """The (path, label) pairs, made when asked for so that workers need no copy of them."""

    def __init__(self, data: Dataset, root: str) -> None:
        self._data, self._root = data, root

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        return os.path.join(self._root, self._data.name(index)), int(
            self._data._manifest.labels[index]
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


class ImageFolder(torch.utils.data.Dataset[tuple[Any, Any]]):
    """Images in a folder for each class, listed and labelled as torchvision does.

    A `loader` is given the path of a local copy. Assigning to `samples` changes what is read.
    """

    def __init__(
        self,
        root: AnyPath,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
        *,
        cache: Cache | None = None,
    ) -> None:
        self.root = os.path.expanduser(os.fsdecode(root))
        self.transform, self.target_transform, self.loader = transform, target_transform, loader
        self.extensions = None if is_valid_file else _EXTENSIONS
        filters = self.extensions and tuple(f"*{extension}" for extension in self.extensions)
        rules = Rules(filters, hidden=True, root_files=False, by_path=True)
        self._data = Dataset._make(root, None, None, None, rules, Format(), cache)
        self.cache, self.classes = self._data.cache, self._data.classes
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        if is_valid_file:
            pairs = enumerate(_Samples(self._data, self.root))
            kept = [
                (self._data.name(i), label) for i, (path, label) in pairs if is_valid_file(path)
            ]
            names, labels = zip(*kept) if kept else ((), ())
            self._data = Dataset(root, files=names, labels=labels, cache=self.cache)
        counts = np.bincount(self._data._manifest.labels, minlength=len(self.classes))
        if (empty := [self.classes[i] for i in np.flatnonzero(counts == 0)]) and not allow_empty:
            raise FileNotFoundError(
                f"No image was found for the classes {', '.join(empty)} in {self.root}. "
                "Remove those folders, or pass allow_empty=True."
            )
        self._listed = _Samples(self._data, self.root)
        self.samples: Sequence[tuple[str, int]] = self._listed
        self.imgs = self.samples

    @functools.cached_property
    def targets(self) -> list[int]:
        return self._data._manifest.labels.tolist()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self.samples is self._listed and not self.loader:
            return self._decoded(index, *self._data._one(index, Packs.read))
        path, label = self.samples[index]
        if self.loader:
            return self._transformed(self.loader(os.fspath(self.cache.local_path(path))), label)
        return self._decoded(index, self.cache.read(path), label)

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        is_plain = type(self).__getitem__ is ImageFolder.__getitem__ and not self.loader
        if not (is_plain and self.samples is self._listed):
            return [self[index] for index in indices]
        pairs = self._data._several(indices, Packs.read)
        return [self._decoded(index, *pair) for index, pair in zip(indices, pairs)]

    def prefetch(self, indices: Iterable[int]) -> None:
        if self.samples is self._listed:
            self._data.prefetch(indices)
        else:
            self.cache.prefetch(self.samples[index][0] for index in indices)

    @property
    def _manifest(self) -> Manifest | None:
        return self._data._manifest if self.samples is self._listed else None

    def _decoded(self, index: int, data: bytes | Bytes, label: int) -> tuple[Any, Any]:
        try:
            image = Image.open(io.BytesIO(bytes(data))).convert("RGB")
        except OSError as error:
            raise OSError(f"Cannot decode {self.samples[index][0]}: {error}") from error
        return self._transformed(image, label)

    def _transformed(self, image: Any, label: int) -> tuple[Any, Any]:
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )
