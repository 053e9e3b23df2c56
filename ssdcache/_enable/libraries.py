"""Libraries that open files in C. Each is patched if the script imports it."""

import contextlib
import functools
import os
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ssdcache._enable import copies, patches, state

_MOST_NAMES = 65536

#: The source's name for each copy that HDF5 has lately been given.
_hdf5_names: OrderedDict[str, str] = OrderedDict()


def install() -> None:
    patches.when_imported("cv2", _patch_cv2)
    patches.when_imported("torchvision.io.image", _patch_torchvision)
    patches.when_imported("torch.serialization", _patch_torch)
    patches.when_imported("soundfile", _patch_soundfile)
    patches.when_imported("h5py", _patch_h5py)
    patches.when_imported("av", _patch_av)


def _through_a_copy(call: Callable[[Any], Any], file: Any) -> Any:
    with copies.local_name(state.locate(file)) as local:
        if local:
            with contextlib.suppress(Exception):  # then the source's path is in the error
                return call(local)
    return call(file)


def _reading(keyword: str) -> Callable[[Any], Any]:
    def wrap(real: Any) -> Any:
        def read(*arguments: Any, **options: Any) -> Any:
            if not arguments and keyword in options:
                arguments = (options.pop(keyword),)
            if not arguments:
                return real(**options)
            return _through_a_copy(lambda file: real(file, *arguments[1:], **options), arguments[0])

        return read

    return wrap


def _writing(place: int, keyword: str) -> Callable[[Any], Any]:
    def wrap(real: Any) -> Any:
        def write(*arguments: Any, **options: Any) -> Any:
            state.note_written(arguments[place] if len(arguments) > place else options.get(keyword))
            return real(*arguments, **options)

        return write

    return wrap


def _patch_cv2(cv2: Any) -> None:
    for name in ("imread", "imreadmulti"):
        patches.wrap(cv2, name, _reading("filename"))
    for name in ("imwrite", "imwritemulti"):
        patches.wrap(cv2, name, _writing(0, "filename"))


def _patch_torchvision(image: Any) -> None:
    patches.wrap(image, "read_file", _reading("path"))  # which the decoders call with a path
    patches.wrap(image, "write_file", _writing(0, "filename"))


def _patch_torch(serialization: Any) -> None:
    patches.wrap(serialization, "save", _writing(1, "f"))


def _patch_soundfile(soundfile: Any) -> None:
    def wrap(real: Any) -> Any:
        def _open(self: Any, file: Any, *arguments: Any, **options: Any) -> Any:
            if set(self.mode) <= set("rb"):
                return _through_a_copy(lambda name: real(self, name, *arguments, **options), file)
            state.note_written(file)
            return real(self, file, *arguments, **options)

        return _open

    patches.wrap(soundfile.SoundFile, "_open", wrap)


def _patch_av(av: Any) -> None:
    def wrap(real: Any) -> Any:
        def open(file: Any, mode: Any = None, *arguments: Any, **options: Any) -> Any:
            if mode not in (None, "r"):
                state.note_written(file)
            elif state.current and (path := state.locate(file)):
                if state.spy:
                    return real(state.spy(path), mode, *arguments, **options)
                # A file object keeps its name, from which FFmpeg finds a playlist's other files.
                if cached := state.current.open(path):
                    with contextlib.suppress(Exception):
                        raw = copies.Raw(cached, path, os.fsdecode(file))
                        return real(raw, mode, *arguments, **options)
            return real(file, mode, *arguments, **options)

        return open

    patches.wrap(av, "open", wrap, sys.modules["av.container"])


def _patch_h5py(h5py: Any) -> None:
    patches.wrap(h5py.File, "__init__", _hdf5_open)
    patches.wrap(h5py.File, "filename", _hdf5_filename)
    patches.wrap(h5py.Group, "__getitem__", functools.partial(_hdf5_member, h5py))


def _hdf5_open(real: Any) -> Any:
    def __init__(self: Any, name: Any, mode: Any = "r", *arguments: Any, **options: Any) -> None:
        def open(file: Any) -> None:
            real(self, file, mode, *arguments, **options)
            if file is not name:
                _hdf5_names[file] = os.fsdecode(name)
                if len(_hdf5_names) > _MOST_NAMES:
                    _hdf5_names.popitem(last=False)

        if mode not in ("r", None):
            state.note_written(name)
        elif not (arguments or options.get("driver") or options.get("swmr")):
            return _through_a_copy(open, name)  # type: ignore[no-any-return]
        return open(name)

    return __init__


def _hdf5_filename(real: Any) -> Any:
    return property(lambda self: _hdf5_names.get(name := real.fget(self), name))


def _hdf5_member(h5py: Any, real: Any) -> Any:
    """HDF5 seeks linked files beside the copy, and fills a virtual dataset with zeros if it fails.

    So what reaches into other files is opened at the source.
    """

    def source_of(group: Any) -> str | None:
        return _hdf5_names.get(os.fsdecode(h5py.h5f.get_name(group.id))) if group else None

    def leads_out(group: Any, name: Any) -> bool:
        """Tell whether a name that was not found has a link on its way, or is simply missing."""
        steps = os.fsencode(name).split(b"/")
        for path in filter(None, (b"/".join(steps[: end + 1]) for end in range(len(steps)))):
            if not group.id.links.exists(path):
                return False
            if group.id.links.get_info(path).type != h5py.h5l.TYPE_HARD:
                return True
        return False

    def __getitem__(self: Any, name: Any) -> Any:
        try:
            found = real(self, name)
            if not (isinstance(found, h5py.Dataset) and found.is_virtual and source_of(self)):
                return found
        except KeyError:
            if not (source_of(self) and isinstance(name, str | bytes) and leads_out(self, name)):
                raise
        with state.unpatched():
            group = real(h5py.File(source_of(self), "r"), self.name)
        return real(group, name if isinstance(name, str | bytes) else found.name)

    return __getitem__
