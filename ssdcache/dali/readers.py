"""Drop-ins for DALI's readers in `fn.readers` and `ops.readers`.

Beyond the native arguments, each takes:

    cache: the `Cache` to read through. By default, one set up by the environment.
    parallel: True reads in DALI's workers, and False in the trainer. It is fetched ahead either
        way. By default, workers read if batches are large or `py_num_workers` is above 1.
    placement: "nearby", "fixed" or "none", as for `Schedule`, or "native" for exactly DALI's own
        order. By default it is "native" beside a reader that has that order, and otherwise follows
        from the native arguments. Without a shuffle, "none" deals the samples round-robin.
    start_epoch: the epoch whose order comes first.
"""

import functools
import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from ssdcache._base.location import AnyPath
from ssdcache._dataset import Dataset
from ssdcache._samples.table import Format
from ssdcache._samples.trees import Rules, patterns
from ssdcache._webdataset import make_webdataset
from ssdcache.dali._coco import Annotations
from ssdcache.dali._contents import Arrays, Files
from ssdcache.dali._grouping import ByIndex, ByScan
from ssdcache.dali._native import shard_indices
from ssdcache.dali._npy import view_of
from ssdcache.dali._options import Options, ShardOptions, given
from ssdcache.dali._pipeline import unconverted
from ssdcache.dali._source import labels_of
from ssdcache.dali._source_info import Spelling
from ssdcache.dali._tensors import owning
from ssdcache.dali._transport import Annotation
from ssdcache.dali._webdataset import Components, Outputs, counts_by_shard, numpy_types

__all__ = ["COCO", "File", "Numpy", "Webdataset", "coco", "file", "numpy", "webdataset"]

_EXTENSIONS = "jpg jpeg png bmp tif tiff pnm ppm pgm pbm jp2 webp flac ogg wav"
_FILE_FILTERS = tuple(f"*.{extension}" for extension in _EXTENSIONS.split())
_STAGE = "give DALI's reader local copies of its files, from cache.local_paths(paths)"
# What to do for each of DALI's readers that has no drop-in.
_ALTERNATIVES = {
    **dict.fromkeys(("tfrecord", "mxnet", "video", "videoresize", "fits"), _STAGE),
    **dict.fromkeys(("caffe", "caffe2"), "copy the LMDB folder to the node's disk"),
    "nemoasr": "read the audio files with readers.file(files=...), and use fn.decoders.audio",
    "sequence": "read the frames with cache.read in a callback of fn.external_source",
}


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

    shared = Options(**given(options))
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
    spelling, numbering = Spelling.of(data, file_list, files, form), _numbering(data)
    contents, numbers = shared.add(data, Files(data, spelling), [numbering]).nodes
    # A checkpoint fits only a graph with the same operators, and stored ones have this copy.
    return contents, fn.copy(numbers, preserve=True) if shared.has_checkpoints else numbers


def _numbering(data: Dataset) -> Annotation:
    return lambda indices: owning(labels_of(data, indices))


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

    shared = Options(**given(options))
    rules = Rules()
    if files is not None:
        files = _listed(files)
    elif not file_list:
        rules = Rules((file_filter or "*.npy",), case_sensitive=True, hidden=True, depth=1)
    form = Format(name_column, names_only=True)
    data = shared.dataset(file_root, file_list, files, None, rules, form)
    is_listed = files is not None or file_list
    spelling = Spelling.of(data, file_list, files, form) if is_listed else Spelling(in_root=b"./")
    drop_in = shared.add(data, Arrays(data, spelling))
    (arrays,) = drop_in.nodes
    region = given(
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


@unconverted
def coco(
    *,
    file_root: AnyPath | None = None,
    annotations_file: AnyPath | None = None,
    preprocessed_annotations: AnyPath | None = None,
    images: Iterable[AnyPath] | None = None,
    ltrb: bool | None = None,
    ratio: bool | None = None,
    size_threshold: float | None = None,
    skip_empty: bool | None = None,
    include_iscrowd: bool | None = None,
    avoid_class_remapping: bool | None = None,
    polygon_masks: bool | None = None,
    pixelwise_masks: bool | None = None,
    image_ids: bool | None = None,
    save_preprocessed_annotations: bool | None = None,
    save_preprocessed_annotations_dir: AnyPath | None = None,
    masks: bool | None = None,
    save_img_ids: bool | None = None,
    meta_files_path: AnyPath | None = None,
    dump_meta_files: bool | None = None,
    dump_meta_files_path: AnyPath | None = None,
    **options: Any,
) -> list[Any]:
    """Return the images and annotations that `fn.readers.coco` would, through the cache."""
    shared = Options(**given(options))
    if file_root is None:
        raise ValueError("Give file_root, the folder that the images' names are relative to.")
    save_to = save_preprocessed_annotations_dir or dump_meta_files_path
    saves = save_preprocessed_annotations or dump_meta_files
    if saves and not save_to:
        raise ValueError("save_preprocessed_annotations needs save_preprocessed_annotations_dir.")
    parsing = given(
        {"ltrb": ltrb, "ratio": ratio, "size_threshold": size_threshold, "skip_empty": skip_empty}
        | {"include_iscrowd": include_iscrowd, "avoid_class_remapping": avoid_class_remapping}
        | {"images": None if images is None else list(map(os.fsdecode, _listed(images)))}
        | {"polygon_masks": polygon_masks or masks, "pixelwise_masks": pixelwise_masks}
        | {"image_ids": image_ids or save_img_ids}
    )
    folder = preprocessed_annotations or meta_files_path
    found = Annotations(shared.cache, annotations_file, folder, parsing, save_to if saves else None)
    files: list[AnyPath] = list(map(os.fsdecode, found.names))
    data = shared.dataset(file_root, None, files, range(len(files)), Rules(), Format())
    outputs = found.outputs(shared.threads, counts_coordinates=bool(masks))
    contents = Files(data, Spelling.of(data, None, files, Format()))
    return list(shared.add(data, contents, outputs).nodes)


@unconverted
def webdataset(
    *,
    paths: AnyPath | Iterable[AnyPath],
    ext: str | Sequence[str],
    index_paths: AnyPath | Iterable[AnyPath] | None = None,
    dtypes: Any = None,
    missing_component_behavior: str | None = "",
    case_sensitive_extensions: bool | None = True,
    **options: Any,
) -> Any:
    """Return the members that `fn.readers.webdataset` would, through the cache."""
    is_swapped = options.pop("_is_swapped", False)  # by `run`, for the script's native reader
    shared, missing = ShardOptions(**given(options)), (missing_component_behavior or "").lower()
    if missing not in ("", "empty", "skip", "error"):
        raise ValueError(
            f"missing_component_behavior is {missing_component_behavior!r}; "
            "use one of 'empty', 'skip', 'error'."
        )
    is_exact = case_sensitive_extensions is None or bool(case_sensitive_extensions)
    outputs = Outputs.of(_listed(ext), is_exact, skips=missing == "skip")
    types = numpy_types(None if dtypes is None else _listed(dtypes), len(outputs.extensions))
    paths, indexes = _listed(paths), None if index_paths is None else _listed(index_paths)
    make = functools.partial(make_webdataset, paths, indexes or None, shared.cache, outputs)
    if is_swapped:
        data = make(ByIndex(shared.cache, indexes) if indexes else ByScan(shared.cache, paths))
    # A checkpoint goes on with the samples that it was saved with, by whichever rule.
    if not is_swapped or not shared.can_resume(data):
        data = make()
    contents = Components(data, outputs, types, paths)
    contents.check(must_be_full=missing == "error")
    order = functools.partial(shard_indices, counts_by_shard(data))
    nodes = shared.add(data, contents, native_indices=order).nodes
    return list(nodes) if len(nodes) > 1 else nodes[0]


class File:
    """The `ops.readers.File` spelling of `file`. It may be made outside the pipeline."""

    _function: Callable[..., Any] = staticmethod(file)

    def __init__(self, **arguments: Any) -> None:
        self._arguments = arguments

    @unconverted
    def __call__(self, **arguments: Any) -> Any:
        return self._function(**self._arguments | arguments)


class Numpy(File):
    """The `ops.readers.Numpy` spelling of `numpy`."""

    _function = staticmethod(numpy)


class COCO(File):
    """The `ops.readers.COCO` spelling of `coco`."""

    _function = staticmethod(coco)


class Webdataset(File):
    """The `ops.readers.Webdataset` spelling of `webdataset`."""

    _function = staticmethod(webdataset)


def _missing(name: str) -> NoReturn:
    message = f"module {__name__!r} has no attribute {name!r}"
    if remedy := _ALTERNATIVES.get(name.lower().replace("_", "")):
        functions = ", ".join(filter(str.islower, __all__))
        message = f"ssdcache has no drop-in for {name}, only for {functions}. Instead, {remedy}."
    raise AttributeError(message)


globals()["__getattr__"] = _missing  # hidden from type checkers, which would then allow any name


def _listed(some: Any) -> list[Any]:
    return (
        list(some) if isinstance(some, Iterable) and not isinstance(some, str | bytes) else [some]
    )


def _show_shared_arguments(function: Any) -> None:
    own = list(inspect.signature(function).parameters.values())[:-1]
    shared = inspect.signature(Options).parameters.values()
    function.__signature__ = inspect.Signature([*own, *shared])


_show_shared_arguments(file)
_show_shared_arguments(numpy)
_show_shared_arguments(coco)
_show_shared_arguments(webdataset)
