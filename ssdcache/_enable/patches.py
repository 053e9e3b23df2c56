"""Replacing other modules' functions, once they are imported, and putting them back."""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

_undo: list[tuple[Any, str, Any]] = []
_awaited: dict[str, Callable[[Any], None]] = {}
_UNTOUCHED = ("_io", "posix", "_frozen_importlib", "importlib", "ssdcache", "threading")
_is_late = False  # the script may have imported the originals by name already


class _LikeBuiltin(staticmethod):  # type: ignore[type-arg]
    """Unlike a function, a built-in does not become a method when it is put in a class."""

    def __reduce__(self) -> str:
        return self.__name__


def wrap(owner: Any, name: str, make: Callable[[Any], Any], *also: Any) -> None:
    """Replace `owner.name`, and the same name in each of `also`, with `make(original)`."""
    real = vars(owner).get(name)
    if real is None or hasattr(real, "_ssdcache_wraps"):
        return
    new = make(real)
    if isinstance(new, types.FunctionType):
        functools.update_wrapper(new, real)
        vars(new)["__prepare_scriptable__"] = lambda: real  # what torch.jit.script compiles
        if isinstance(real, types.BuiltinFunctionType):
            new = _LikeBuiltin(new)
            vars(new)["__module__"] = owner.__name__
        vars(new)["_ssdcache_wraps"] = True
    places = [(holder, name) for holder in (owner, *also) if vars(holder).get(name) is real]
    if _is_late and isinstance(owner, types.ModuleType):
        places += _imported_by_name(real)
    for holder, key in places:
        assign(holder, key, new)
    for abilities in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if real in abilities:
            abilities.add(new)


def assign(holder: Any, name: str, value: Any) -> None:
    _undo.append((holder, name, vars(holder)[name]))
    setattr(holder, name, value)


def _imported_by_name(real: Any) -> list[tuple[Any, str]]:
    return [
        (module, key)
        for title, module in list(sys.modules.items())
        if type(module) is types.ModuleType and not title.startswith(_UNTOUCHED)
        if id(real) in map(id, list(vars(module).values()))
        for key, value in list(vars(module).items())
        if value is real
    ]


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch(module)` now if the module is there, or else as soon as it is imported."""
    global _is_late
    _awaited[name] = patch
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    if name in sys.modules:
        _is_late = True
        try:
            patch(sys.modules[name])
        finally:
            _is_late = False


def are_installed() -> bool:
    return bool(_awaited)


def remove() -> None:
    _awaited.clear()
    if _Finder in sys.meta_path:
        sys.meta_path.remove(_Finder)
    while _undo:
        setattr(*_undo.pop())


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _awaited:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.loader:
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, real: Any) -> None:
        self._real = real

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._real
        self._real.exec_module(module)
        if patch := _awaited.get(name):
            patch(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)
