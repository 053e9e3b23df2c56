"""torchvision's ImageFolder, through the cache."""

import functools
import io
import operator
import os
from collections import UserList
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
import torch.utils.data

from ssdcache._base.location import AnyPath
from ssdcache._cache import Cache
from ssdcache._dataset import Dataset, make_dataset, read_sample, read_samples, samples_of
from ssdcache._samples.manifest import Manifest
from ssdcache._samples.table import Format
from ssdcache._samples.trees import Rules
from ssdcache._store.packs import Bytes, Packs

try:
    from torchvision import datasets as _vision
except (ImportError, RuntimeError):  # it is absent, or was built for another torch
    _vision = None

if TYPE_CHECKING or _vision is None:
    _Base = torch.utils.data.Dataset[tuple[Any, Any]]
else:
    _Base = _vision.ImageFolder

_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_FOLDERS_AT_ONCE = 32

Sample = tuple[str, int]


def _path(top: str, name: str) -> str:
    """In an object store, a name may start with a slash or be a URL."""
    return name if "://" in name else os.path.join(top, "") + name


def _pairs(data: Dataset, top: str) -> list[Sample]:
    manifest = samples_of(data).manifest
    names = map(os.fsdecode, manifest.names(np.arange(len(manifest))))
    return [(_path(top, name), y) for name, y in zip(names, manifest.labels.tolist())]


class _Listed(list[Sample]):
    """Any edit gives a dataset the order of one that is known by its indices, even an idle edit."""

    def __init__(self, samples: Iterable[Sample] = (), is_edited: bool = False) -> None:
        super().__init__(samples)
        self.is_edited = is_edited

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _Listed, (list(self), self.is_edited)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.is_edited = True
        super().__setitem__(index, value)

    def sort(self, **options: Any) -> None:
        self.is_edited = True
        super().sort(**options)


class _Samples(UserList[Sample]):
    """What `samples` is in the pickles of 0.1.0."""

    _data: Dataset
    _root: str
    changed: list[Sample] | None = None

    @functools.cached_property
    def data(self) -> list[Sample]:  # type: ignore[override]
        return _pairs(self._data, self._root) if self.changed is None else self.changed


class _Pillow:
    """The default `loader`, which subclasses call with a sample's path."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def __call__(self, path: AnyPath) -> Any:
        return _decode(self._cache.read(path), lambda: path)


def _decode(data: bytes | Bytes, path: Callable[[], object]) -> Any:
    from PIL import Image  # the loader and the sampler do without it

    try:
        return Image.open(io.BytesIO(bytes(data))).convert("RGB")
    except OSError as error:
        raise type(error)(f"Cannot decode {path()}: {error}") from error


def _both(transform: Any, target_transform: Any) -> Any:
    """Return torchvision's `transforms`, which its v2 wrapper calls in place of the two."""
    if _vision is None or (transform is None and target_transform is None):
        return None
    return _vision.vision.StandardTransform(transform, target_transform)


def _walk(folder: str) -> list[str]:
    found = sorted(os.walk(folder, followlinks=True))
    return [os.path.join(at, name) for at, _, names in found for name in sorted(names)]


def _refuse_empty(classes: Iterable[str], root: object) -> None:
    if names := ", ".join(classes):
        raise FileNotFoundError(
            f"No image was found for the classes {names} in {root}. "
            "Remove those folders, or pass allow_empty=True."
        )


class ImageFolder(_Base):
    """Images in a folder for each class, listed and labelled as torchvision does.

    A `loader` is given the path of a local copy. Changing `samples` changes what is read.
    """

    cache: Cache
    samples: list[Sample]
    imgs: list[Sample]
    targets: list[int]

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
        self._listed_in = os.path.expanduser(os.fsdecode(root))
        self.root = root if isinstance(root, os.PathLike) else self._listed_in
        self.transform, self.target_transform = transform, target_transform
        self.transforms = _both(transform, target_transform)
        self.extensions = None if is_valid_file else _EXTENSIONS
        self._listed: _Listed | None = None  # the list that was made of `_data`
        self._unedited: tuple[Sample, ...] = ()  # what that held at first
        hooks = (getattr(self.find_classes, "__func__", None), self.make_dataset)
        if hooks == (ImageFolder.find_classes, ImageFolder.make_dataset):
            self._list_through(cache, root, is_valid_file, allow_empty)
        else:
            self._cache = Cache() if cache is None else cache
            folder: Any = self.root
            self.classes, self.class_to_idx = self.find_classes(folder)
            self.samples = self.imgs = self.make_dataset(
                folder,
                class_to_idx=self.class_to_idx,
                extensions=self.extensions,
                is_valid_file=is_valid_file,
                allow_empty=allow_empty,
            )
            self.targets = [sample[1] for sample in self.samples]
        vars(self).setdefault("cache", self._cache)  # subclasses often have one of their own
        self.loader = loader or _Pillow(self._cache)

    def find_classes(self, directory: str | os.PathLike[str]) -> tuple[list[str], dict[str, int]]:
        """Return the classes, and each one's label. A subclass may override this."""
        classes = sorted(entry.name for entry in os.scandir(directory) if entry.is_dir())
        if not classes:
            raise FileNotFoundError(f"There is no folder for any class in {directory}.")
        return classes, {name: label for label, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: str | os.PathLike[str],
        class_to_idx: dict[str, int],
        extensions: str | Sequence[str] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[Sample]:
        """Return each sample's path and label. A subclass may override this."""
        if not class_to_idx:
            raise ValueError("class_to_idx must name at least one class.")
        if (extensions is None) == (is_valid_file is None):
            raise ValueError("Give either extensions or is_valid_file.")
        endings = extensions if isinstance(extensions, str) else tuple(extensions or ())
        is_valid = is_valid_file or (lambda path: path.lower().endswith(endings))
        top, names = os.path.expanduser(directory), sorted(class_to_idx)
        with ThreadPoolExecutor(_FOLDERS_AT_ONCE) as pool:
            listings = pool.map(_walk, [os.path.join(top, name) for name in names])
            found = {name: list(filter(is_valid, paths)) for name, paths in zip(names, listings)}
        if not allow_empty:
            _refuse_empty((name for name in names if not found[name]), top)
        return [(path, class_to_idx[name]) for name in names for path in found[name]]

    def __getattr__(self, name: str) -> Any:
        """Make the lists only if they are asked for: those of a million samples take 200 MB."""
        if name == "targets" and "_data" in vars(self):
            self.targets = samples_of(self._data).manifest.labels.tolist()
        elif name in ("samples", "imgs") and "_data" in vars(self):
            self._make_samples()
        return object.__getattribute__(self, name)

    def __len__(self) -> int:
        return len(self._data if self._is_untouched else self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if self._uses_pillow and self._is_as_listed([index]):
            return self._decoded(index, *read_sample(self._data, index, Packs.copies))
        path, label = self._sample(index)
        if self._uses_pillow:
            return self._transformed(_Pillow(self._cache)(path), label)
        return self._transformed(self.loader(self._local(path)), label)

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        is_plain = type(self).__getitem__ is ImageFolder.__getitem__ and self._uses_pillow
        if not (is_plain and self._is_as_listed(indices)):
            return [self[index] for index in indices]
        pairs = read_samples(self._data, indices, Packs.copies)
        return [self._decoded(index, *pair) for index, pair in zip(indices, pairs)]

    def prefetch(self, indices: Iterable[int]) -> None:
        count, indices = ImageFolder.__len__(self), list(indices)
        if len(self) != count:  # a subclass that repeats or pairs its samples
            indices = [index for index in indices if index < count]
        if self._is_as_listed(indices):
            self._data.prefetch(indices)
        else:
            paths = (self.samples[index][0] for index in indices)
            self._cache.prefetch(path for path in paths if isinstance(path, str | os.PathLike))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_listed_in" not in state:
            self._upgrade()

    def _upgrade(self) -> None:
        """Make what 0.1.0 pickled into what `__init__` makes."""
        own, self._listed, self._unedited = vars(self), None, ()
        self._listed_in = own["root"]
        own.setdefault("_cache", own.get("cache"))
        own.setdefault("transforms", _both(self.transform, self.target_transform))
        for name in ("samples", "imgs"):
            if isinstance(old := own[name], _Samples):
                if old.changed is None and old._data is own.get("_data"):  # noqa: SLF001
                    del own[name]
                else:
                    own[name] = old.data

    def _list_through(
        self,
        cache: Cache | None,
        root: AnyPath,
        is_valid_file: Callable[[str], bool] | None,
        allow_empty: bool,
    ) -> None:
        """Find what `find_classes` and `make_dataset` would, from listings that are cached."""
        filters = self.extensions and tuple(f"*{extension}" for extension in self.extensions)
        rules = Rules(filters, hidden=True, root_files=False, by_path=True)
        self._data = make_dataset(root, None, None, None, rules, Format(), cache)
        self._cache, self.classes = self._data.cache, self._data.classes
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        if is_valid_file:
            pairs = enumerate(_pairs(self._data, self._listed_in))
            kept = [
                (self._data.name(i), label) for i, (path, label) in pairs if is_valid_file(path)
            ]
            names, labels = zip(*kept) if kept else ((), ())
            self._data = Dataset(root, files=names, labels=labels, cache=self._cache)
        if not allow_empty:
            counts = np.bincount(
                samples_of(self._data).manifest.labels, minlength=len(self.classes)
            )
            _refuse_empty((self.classes[i] for i in np.flatnonzero(counts == 0)), self.root)
        if type(self) is not ImageFolder:  # it may well read them in each worker
            self.samples = self.imgs = self._make_samples()

    def _make_samples(self) -> list[Sample]:
        samples = _Listed(_pairs(self._data, self._listed_in))
        for name in ("samples", "imgs"):
            vars(self).setdefault(name, samples)
        self._listed, self._unedited = samples, tuple(samples)
        return samples

    @property
    def _is_untouched(self) -> bool:
        return type(self) is ImageFolder and "samples" not in vars(self)

    def _is_as_listed(self, indices: Iterable[int] | None = None) -> bool:
        """Tell whether these samples, or all, are still those of `_data`."""
        if self._is_untouched:
            return True
        samples, unedited = self.samples, self._unedited
        if samples is not self._listed or len(samples) != len(unedited):
            return False
        if samples.is_edited:
            return False
        if indices is None:
            return all(map(operator.is_, samples, unedited))
        return all(samples[index] is unedited[index] for index in indices)

    def _sample(self, index: int) -> Sample:
        if not self._is_untouched:
            return self.samples[index]
        path = _path(self._listed_in, self._data.name(index))
        return path, int(samples_of(self._data).manifest.labels[index])

    @property
    def _uses_pillow(self) -> bool:
        return self.loader is None or isinstance(self.loader, _Pillow)

    @property
    def _manifest(self) -> Manifest | None:
        return samples_of(self._data).manifest if self._is_as_listed() else None

    def _local(self, path: Any) -> Any:
        """Return a local copy's path, unless the name is one that only the loader understands."""
        try:
            return os.fspath(self._cache.local_path(path))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, TypeError):
            return path

    def _decoded(self, index: int, data: bytes | Bytes, label: int) -> tuple[Any, Any]:
        return self._transformed(_decode(data, lambda: self._sample(index)[0]), label)

    def _transformed(self, image: Any, label: int) -> tuple[Any, Any]:
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )
