"""Drop-ins for `fn.readers.file` and `fn.readers.numpy`.

Beyond the native arguments, each takes:

    cache: the `Cache` to read through. By default, one set up by the environment.
    parallel: False reads in the trainer rather than in DALI's workers. It is still fetched ahead.
    placement: "nearby", "fixed" or "none", as for `Schedule`. By default it follows from the
        native arguments. Without a shuffle, "none" deals the samples round-robin.
    start_epoch: the epoch whose order comes first.
"""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from ssdcache._base import parse
from ssdcache._base.location import AnyPath
from ssdcache._cache import Cache
from ssdcache._dataset import Dataset
from ssdcache._order.schedule import Schedule, require_same
from ssdcache._source.table import Format
from ssdcache._source.trees import Rules, patterns
from ssdcache.dali._npy import view_of
from ssdcache.dali._pipeline import StandIns, identity, unconverted
from ssdcache.dali._source import ArrayReader, Reader

__all__ = ["File", "Numpy", "file", "numpy"]

_EXTENSIONS = "jpg jpeg png bmp tif tiff pnm ppm pgm pbm jp2 webp flac ogg wav"
_FILE_FILTERS = tuple(f"*.{extension}" for extension in _EXTENSIONS.split())


@unconverted
def file(
    *,
    file_root: AnyPath | None = None,
    file_list: AnyPath | None = None,
    files: Iterable[AnyPath] | None = None,
    labels: Iterable[int] | None = None,
    file_filters: str | Sequence[str] | None = None,
    dir_filters: str | Sequence[str] | None = None,
    case_sensitive_filter: bool | None = False,
    name_column: str | None = None,
    label_column: str | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """Return the bytes and the labels that `fn.readers.file` would, through the cache."""
    from nvidia.dali import fn

    shared = _Options(**_given(options))
    rules = Rules()
    if files is not None:
        files = _listed(files)
        labels = range(len(files)) if labels is None else labels
    elif not file_list:
        rules = Rules(
            patterns(file_filters, "file_filters") or _FILE_FILTERS,
            patterns(dir_filters, "dir_filters"),
            case_sensitive=bool(case_sensitive_filter),
            hidden=True,
            root_files=False,
            depth=1,
        )
    data = shared.dataset(
        file_root, file_list, files, labels, rules, Format(name_column, label_column)
    )
    contents, numbers = shared.add(Reader, data, outputs=2)
    # Uncopied, the labels would be handed on as a view of a buffer that is about to be reused.
    # Preserving the copy spares a pipeline that ignores them DALI's warning of an unused output.
    return contents, fn.copy(numbers, preserve=True)


@unconverted
def numpy(
    *,
    file_root: AnyPath | None = None,
    file_list: AnyPath | None = None,
    files: Iterable[AnyPath] | None = None,
    file_filter: str | None = "*.npy",
    roi_start: Any = None,
    rel_roi_start: Any = None,
    roi_end: Any = None,
    rel_roi_end: Any = None,
    roi_shape: Any = None,
    rel_roi_shape: Any = None,
    roi_axes: int | Sequence[int] | None = None,
    out_of_bounds_policy: str | None = "error",
    fill_value: float | None = 0.0,
    cache_header_information: bool = False,
    use_o_direct: bool = False,
    register_buffers: bool = True,
    name_column: str | None = None,
    **options: Any,
) -> Any:
    """Return the arrays that `fn.readers.numpy` would on the CPU, through the cache."""
    from nvidia.dali import fn, types

    shared = _Options(**_given(options))
    rules = Rules()
    if files is None and not file_list:
        rules = Rules((file_filter or "*.npy",), case_sensitive=True, hidden=True, depth=1)
    form = Format(name_column, names_only=True)
    data = shared.dataset(file_root, file_list, files, None, rules, form)
    (arrays,) = shared.add(ArrayReader, data, outputs=1)
    region = _given(
        {"start": roi_start, "rel_start": rel_roi_start, "end": roi_end}
        | {"rel_end": rel_roi_end, "shape": roi_shape, "rel_shape": rel_roi_shape}
    )
    if not region:
        return arrays
    is_bool = view_of(data[0][0]).dtype == bool  # which fn.slice does not take
    arrays = fn.slice(
        fn.cast(arrays, dtype=types.UINT8) if is_bool else arrays,
        axes=[] if roi_axes is None else roi_axes,
        out_of_bounds_policy=out_of_bounds_policy,
        fill_values=fill_value,
        **region,
    )
    return fn.cast(arrays, dtype=types.BOOL) if is_bool else arrays


class _Options:
    """The arguments that both readers take. Those that only tune native I/O have no effect."""

    def __init__(
        self,
        *,
        shard_id: int = 0,
        num_shards: int = 1,
        stick_to_shard: bool = False,
        pad_last_batch: bool = False,
        random_shuffle: bool | str = False,
        shuffle_after_epoch: bool | str = False,
        shuffle_after_epoch_seed: int = 0,
        seed: int = -1,
        dont_use_mmap: bool = False,
        prefetch_queue_depth: int = 1,
        name: str | None = None,
        device: str = "cpu",
        cache: Cache | None = None,
        parallel: bool = True,
        placement: str | None = None,
        start_epoch: int = 0,
        initial_fill: int = 1024,
        read_ahead: bool = False,
        lazy_init: bool = False,
        skip_cached_images: bool = False,
        tensor_init_bytes: int = 1048576,
        bytes_per_sample_hint: int | Sequence[int] = 0,
        preserve: bool = False,
    ) -> None:
        self._stand_ins = StandIns.current()
        own_shuffle = parse.switch(random_shuffle, "random_shuffle")
        global_shuffle = parse.switch(shuffle_after_epoch, "shuffle_after_epoch")
        if global_shuffle and (own_shuffle or parse.switch(stick_to_shard, "stick_to_shard")):
            raise ValueError("shuffle_after_epoch cannot go with random_shuffle or stick_to_shard.")
        if device != "cpu":
            raise ValueError(f"device is {device!r}; read on the CPU, and call .gpu() on the data.")
        if start_epoch < 0:
            raise ValueError(f"start_epoch is {start_epoch}, but epochs count from 0.")
        placement = placement or ("nearby" if global_shuffle else "fixed")
        if own_shuffle and placement == "fixed":
            seed = seed if seed >= 0 else self._stand_ins.pipeline.seed or 0
        else:  # every rank must draw the same order, but scripts seed each one differently
            seed = shuffle_after_epoch_seed
        self._order: dict[str, Any] = {"shard_id": shard_id, "num_shards": num_shards}
        self._order |= {"shuffle": own_shuffle or global_shuffle, "placement": placement}
        self._seed, self._start_epoch = seed, start_epoch
        self._pad = parse.switch(pad_last_batch, "pad_last_batch")
        self._mmap = not parse.switch(dont_use_mmap, "dont_use_mmap")
        self._depth = parse.count(prefetch_queue_depth, "prefetch_queue_depth")
        self._name, self._parallel, self._cache = name, parse.switch(parallel, "parallel"), cache

    def dataset(self, root: AnyPath | None, file_list: AnyPath | None, *rest: Any) -> Dataset:
        return Dataset._make(root, file_list or None, *rest, self._cache, ahead=True)

    def add(self, kind: type[Reader], data: Dataset, outputs: int) -> Any:
        if not self._mmap:
            data.cache._stop_mapping()
        seed, start_epoch = self._seed, self._start_epoch
        if saved := self._stand_ins.saved_state():
            seed, start_epoch = saved["identity"]["seed"] or 0, saved["start_epoch"]
        batch_size = self._stand_ins.pipeline.max_batch_size
        schedule = Schedule(data, batch_size, seed=seed, **self._order)
        reader = kind(data, schedule, start_epoch, self._pad)
        if saved:
            require_same(saved["identity"], identity(reader))
        return self._stand_ins.add(reader, outputs, self._name, self._parallel, self._depth)


class File:
    """The `ops.readers.File` spelling of `file`. It may be made outside the pipeline."""

    _function = staticmethod(file)

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments

    @unconverted
    def __call__(self, **arguments: Any) -> Any:
        return self._function(**self._arguments | arguments)


class Numpy(File):
    """The `ops.readers.Numpy` spelling of `numpy`."""

    _function = staticmethod(numpy)


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """As in DALI, an argument that is None takes its default."""
    return {name: value for name, value in arguments.items() if value is not None}


def _listed(files: Any) -> list[AnyPath]:
    return list(files) if isinstance(files, Iterable) and not isinstance(files, str) else [files]


def _show_shared_arguments(function: Any) -> None:
    own = list(inspect.signature(function).parameters.values())[:-1]
    shared = inspect.signature(_Options).parameters.values()
    function.__signature__ = inspect.Signature([*own, *shared])


_show_shared_arguments(file)
_show_shared_arguments(numpy)
