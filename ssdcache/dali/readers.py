"""Drop-ins for `fn.readers.file` and `fn.readers.numpy`.

Beyond the native arguments, each takes:

    cache: the `Cache` to read through. By default, one set up by the environment.
    parallel: False reads in the trainer rather than in DALI's workers. It is still fetched ahead.
    placement: "nearby", "fixed" or "none", as for `Schedule`, or "native" for exactly DALI's own
        order. By default it is "native" beside a reader that has that order, and otherwise follows
        from the native arguments. Without a shuffle, "none" deals the samples round-robin.
    start_epoch: the epoch whose order comes first.
"""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from ssdcache._base import parse
from ssdcache._base.location import AnyPath
from ssdcache._cache import Cache, handle_of
from ssdcache._dataset import Dataset, make_dataset
from ssdcache._order.schedule import TentativeSchedule, require_same
from ssdcache._samples.table import Format
from ssdcache._samples.trees import Rules, patterns
from ssdcache.dali._drop_ins import DropIn, DropIns, identity
from ssdcache.dali._native import file_indices
from ssdcache.dali._npy import view_of
from ssdcache.dali._pipeline import current_pipeline, unconverted
from ssdcache.dali._source import ArrayReader, Reader
from ssdcache.dali._source_info import Spelling

__all__ = ["File", "Numpy", "file", "numpy"]

_EXTENSIONS = "jpg jpeg png bmp tif tiff pnm ppm pgm pbm jp2 webp flac ogg wav"
_FILE_FILTERS = tuple(f"*.{extension}" for extension in _EXTENSIONS.split())
_PLACEMENTS = ("nearby", "fixed", "none", "native")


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
    form = Format(name_column, label_column)
    data = shared.dataset(file_root, file_list, files, labels, rules, form)
    contents, numbers = shared.add(Reader, data, Spelling.of(data, file_list, files, form), 2).nodes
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
    if files is not None:
        files = _listed(files)
    elif not file_list:
        rules = Rules((file_filter or "*.npy",), case_sensitive=True, hidden=True, depth=1)
    form = Format(name_column, names_only=True)
    data = shared.dataset(file_root, file_list, files, None, rules, form)
    is_listed = files is not None or file_list
    spelling = Spelling.of(data, file_list, files, form) if is_listed else Spelling(in_root=b"./")
    drop_in = shared.add(ArrayReader, data, spelling, 1)
    (arrays,) = drop_in.nodes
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
    sides = (rel_roi_end, rel_roi_shape, rel_roi_start, roi_end, roi_shape, roi_start)
    drop_in.ends_in(arrays, argument_inputs=sides)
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
        shuffle_after_epoch_seed: int | None = None,
        seed: int | None = None,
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
        self._pipeline = current_pipeline()
        own_shuffle = parse.switch(random_shuffle, "random_shuffle")
        global_shuffle = parse.switch(shuffle_after_epoch, "shuffle_after_epoch")
        sticks = parse.switch(stick_to_shard, "stick_to_shard")
        if global_shuffle and (own_shuffle or sticks):
            raise ValueError("shuffle_after_epoch cannot go with random_shuffle or stick_to_shard.")
        if device != "cpu":
            raise ValueError(f"device is {device!r}; read on the CPU, and call .gpu() on the data.")
        if start_epoch < 0:
            raise ValueError(f"start_epoch is {start_epoch}, but epochs count from 0.")
        if placement and placement not in _PLACEMENTS:
            choices = ", ".join(map(repr, _PLACEMENTS))
            raise ValueError(f"placement is {placement!r}; use one of {choices}.")
        if placement == "native" and start_epoch:
            raise ValueError(
                'start_epoch cannot go with placement="native", because DALI\'s order always '
                "starts at its beginning. Resume from a checkpoint instead."
            )
        self._pad = parse.switch(pad_last_batch, "pad_last_batch")
        shard = {"shard_id": shard_id, "num_shards": num_shards}
        self._native_order = shard | _given(
            {"random_shuffle": own_shuffle, "initial_fill": initial_fill, "seed": seed}
            | {"shuffle_after_epoch": global_shuffle, "stick_to_shard": sticks}
            | {"shuffle_after_epoch_seed": shuffle_after_epoch_seed, "pad_last_batch": self._pad}
        )
        self._placement = placement or None
        if not placement or placement == "native":
            placement = "nearby" if global_shuffle else "fixed"
        if seed is None or seed < 0:
            seed = self._pipeline.seed
        self._is_repeatable = global_shuffle or seed is not None
        if not (own_shuffle and placement == "fixed"):
            # Every rank must draw the same order, but scripts seed each one differently.
            seed = shuffle_after_epoch_seed
        self._order: dict[str, Any] = {**shard, "placement": placement}
        self._shuffle = own_shuffle or global_shuffle
        self._seed, self._start_epoch = seed or 0, start_epoch
        self._mmap = not parse.switch(dont_use_mmap, "dont_use_mmap")
        self._depth = parse.count(prefetch_queue_depth, "prefetch_queue_depth")
        self._name, self._parallel, self._cache = name, parse.switch(parallel, "parallel"), cache

    def dataset(self, root: AnyPath | None, file_list: AnyPath | None, *rest: Any) -> Dataset:
        return make_dataset(root, file_list or None, *rest, self._cache, ahead=True)

    def add(self, kind: type[Reader], data: Dataset, spelling: Spelling, outputs: int) -> DropIn:
        if not self._mmap:
            handle_of(data.cache).stop_mapping()
        drop_ins = DropIns.of(self._pipeline)
        seed, start_epoch = self._seed, self._start_epoch
        if saved := drop_ins.next_saved_state():
            seed, start_epoch = saved["identity"]["seed"] or 0, saved["start_epoch"]
        schedule = TentativeSchedule(
            drop_ins.partner_of(data) if self._shuffle else data,
            self._pipeline.max_batch_size,
            shuffle=self._shuffle,
            seed=seed,
            **self._order,
        )
        reader = kind(data, schedule, start_epoch, self._pad, spelling)
        if saved:
            require_same(saved["identity"], identity(reader))
        drop_in = DropIn(
            reader,
            name=self._name,
            parallel=self._parallel,
            placement=self._placement,
            is_repeatable=self._is_repeatable,
            native_indices=functools.partial(file_indices, len(data)),
            native_arguments=self._native_order,
            saved=saved,
        )
        drop_ins.add(drop_in, outputs, self._depth)
        return drop_in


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
