"""COCO annotations, in any order, as DALI's own reader gives them.

That reader opens every image, so it cannot run beside ours. But it parses the JSON for us without
opening any, and saves *preprocessed annotations*: a list of names, and a file for each flat array,
with its length in front.
"""

import codecs
import contextlib
import functools
import json
import os
import struct
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdcache._base import libc
from ssdcache._base.location import AnyPath, as_folder, join, location_of, show
from ssdcache._cache import Cache
from ssdcache._order.permutation import Indices
from ssdcache.dali._tensors import owning
from ssdcache.dali._transport import Annotation

_LENGTH = struct.Struct("<I")
_RLE_HEADER = struct.Struct("<QQQ")  # a run-length mask's height, width and number of runs
_NAMES, _RLES = "filenames", "masks_rles"
# The type and shape of one element of each array.
_ARRAYS: dict[str, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys(("offsets", "counts", "labels", "original_ids"), ("<i4", ())),
    **dict.fromkeys(("heights", "widths", "masks_rles_idx"), ("<i4", ())),
    **dict.fromkeys(("polygon_offset", "polygons_count", "masks_offset"), ("<i8", ())),
    **dict.fromkeys(("vertices_offset", "vertices_count", "mask_count"), ("<i8", ())),
    "boxes": ("<f4", (4,)),
    "polygon_data": ("<i4", (3,)),
    "vertices": ("<f4", (2,)),
}


class _Extents(NamedTuple):
    """The arrays that say which elements of another belong to each image."""

    starts: str
    counts: str


_OBJECTS, _MASKS = _Extents("offsets", "counts"), _Extents("masks_offset", "mask_count")
_RUNS = {
    "boxes": _OBJECTS,
    "labels": _OBJECTS,
    "polygon_data": _Extents("polygon_offset", "polygons_count"),
    "vertices": _Extents("vertices_offset", "vertices_count"),
    "masks_rles_idx": _MASKS,
    _RLES: _MASKS,
}


class Annotations:
    def __init__(
        self,
        cache: Cache,
        json_file: AnyPath | None,
        folder: AnyPath | None,
        arguments: dict[str, Any],
        save_to: AnyPath | None,
    ) -> None:
        """`arguments` are the native reader's that choose what to parse and what to give."""
        if bool(json_file) == bool(folder):
            raise ValueError("Give either annotations_file or preprocessed_annotations.")
        self._arguments, origin = arguments, location_of(json_file or folder or "")
        with tempfile.TemporaryDirectory(prefix="ssdcache-coco-") as scratch:
            try:
                (_parse if json_file else _copy)(cache, origin, scratch, arguments)
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"DALI cannot use {show(origin)}: {error}") from None
            files = {path.stem: path.read_bytes() for path in Path(scratch).iterdir()}
        for name, data in files.items() if json_file and save_to else ():
            Path(os.fsdecode(save_to or ""), f"{name}.dat").write_bytes(data)
        self.names = files.pop(_NAMES).removesuffix(b"\n").split(b"\n")
        self._arrays = {name: _array(name, files.get(name, b"")) for name in _ARRAYS}
        self._arrays[_RLES] = _rles(files.get(_RLES, b""))
        needed = ["offsets", "counts"] + ["original_ids"] * bool(arguments.get("image_ids"))
        for name in needed + ["heights", "widths"] * bool(arguments.get("pixelwise_masks")):
            if len(self._arrays[name]) != len(self.names):
                raise ValueError(
                    f"{show(origin)} has {len(self.names)} lines of file names, but "
                    f"{len(self._arrays[name])} {name}. Take line breaks out of the names, and "
                    "save preprocessed annotations with the outputs that are to be read from them."
                )

    def outputs(self, threads: int, counts_coordinates: bool) -> list[Annotation]:
        """Return the outputs after the images. Old scripts count coordinates, not vertices."""
        outputs: list[Annotation] = [self._output("boxes"), self._output("labels")]
        if self._arguments.get("polygon_masks"):
            if counts_coordinates:
                self._arrays["polygon_data"] = self._arrays["polygon_data"] * np.array(
                    [1, 2, 2], "<i4"
                )
            outputs += [self._output("polygon_data"), self._output("vertices")]
        if self._arguments.get("pixelwise_masks"):
            outputs.append(functools.partial(self._drawn, threads))
        if self._arguments.get("image_ids"):
            outputs.append(lambda indices: owning(self._arrays["original_ids"][indices, None]))
        return outputs

    def _output(self, name: str) -> Annotation:
        return lambda indices: owning(self._pieces(name, indices))

    def _pieces(self, name: str, indices: Indices) -> list[NDArray[Any]]:
        array, (starts, counts) = self._arrays[name], map(self._arrays.__getitem__, _RUNS[name])
        if not (len(array) and len(starts)):
            return [array[:0]] * len(indices)
        runs = zip(starts[indices].tolist(), counts[indices].tolist())
        return [array[start : start + count] for start, count in runs]

    def _drawn(self, threads: int, indices: Indices) -> Any:
        """Have the native reader draw a batch's pixel masks, from its annotations alone."""
        from nvidia.dali import Pipeline, fn

        arrays = {name: self._arrays[name][indices] for name in ("heights", "widths")}
        for name, runs in _RUNS.items():
            pieces = self._pieces(name, indices)
            counts = np.array(list(map(len, pieces)), _ARRAYS[runs.counts][0])
            arrays[name], arrays[runs.counts] = np.concatenate(pieces), counts
            arrays[runs.starts] = counts.cumsum(dtype=counts.dtype) - counts
        if self._arguments.get("ratio"):  # which cannot go with preprocessed annotations
            sides = np.stack([arrays["widths"], arrays["heights"]], 1).astype(np.float32)
            arrays["vertices"] *= sides.repeat(arrays["vertices_count"], 0)
        with tempfile.TemporaryDirectory(prefix="ssdcache-coco-") as scratch:
            Path(scratch, f"{_NAMES}.dat").write_text("null\n" * len(indices))
            for name, array in arrays.items():
                data = b"".join(array) if name == _RLES else array.tobytes()
                length = array.size if name == "boxes" else len(array)
                Path(scratch, f"{name}.dat").write_bytes(_LENGTH.pack(length) + data)
            with (twin := Pipeline(len(indices), threads, None, prefetch_queue_depth=1)):
                asked = {"preprocessed_annotations": scratch, "pixelwise_masks": True}
                _images, _boxes, _labels, masks = fn.readers.coco(**_NO_IMAGES, **asked)
                twin.set_outputs(masks)
            return twin.run()[0]


_NO_IMAGES = {"file_root": "/dev", "dont_use_mmap": True, "tensor_init_bytes": 1}


def _parse(cache: Cache, location: bytes, scratch: str, arguments: dict[str, Any]) -> None:
    with open(libc.anonymous_file("ssdcache-coco"), "wb") as copy:
        copy.write(_plausible(cache.read(location).removeprefix(codecs.BOM_UTF8)))
        copy.flush()
        saving = {
            "save_preprocessed_annotations": True,
            "save_preprocessed_annotations_dir": scratch,
        }
        _build(annotations_file=f"/proc/self/fd/{copy.fileno()}", **saving, **arguments)


def _plausible(text: bytes) -> bytes:
    """DALI crashes on a file that is cut off. Only one that looks wrong is parsed here too."""
    looks_right = text[:1] == b"{" and text[1:2] != b"\0" and text.count(b"{") == text.count(b"}")
    if not looks_right and not isinstance(json.loads(text.decode()), dict):
        raise ValueError("it does not hold one JSON object")
    return text


def _copy(cache: Cache, folder: bytes, scratch: str, arguments: dict[str, Any]) -> None:
    for name in (_NAMES, _RLES, *_ARRAYS):
        with contextlib.suppress(*[FileNotFoundError] * (name != _NAMES)):  # an empty array
            data = cache.read(join(as_folder(folder), f"{name}.dat".encode()))
            Path(scratch, f"{name}.dat").write_bytes(data)
    _build(preprocessed_annotations=scratch, **arguments)  # which checks files and arguments


def _build(**arguments: Any) -> None:
    from nvidia.dali import Pipeline, fn

    with (pipeline := Pipeline(1, 1, None)):
        pipeline.set_outputs(*fn.readers.coco(**_NO_IMAGES, **arguments))
    pipeline.build()


def _array(name: str, data: bytes) -> NDArray[Any]:
    kind, shape = _ARRAYS[name]
    return np.frombuffer(memoryview(data)[_LENGTH.size :], kind).reshape(-1, *shape)


def _rles(data: bytes) -> NDArray[np.object_]:
    """Return each run-length mask as the bytes that hold it."""
    masks, start = [], _LENGTH.size
    while start < len(data):
        _height, _width, runs = _RLE_HEADER.unpack_from(data, start)
        end = start + _RLE_HEADER.size + 4 * runs
        masks.append(data[start:end])
        start = end
    return np.array(masks, object)
