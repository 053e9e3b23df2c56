"""DALI's readers. The `fn` spelling calls the `ops` class, so patching that covers both."""

import contextlib
import copy
import functools
import os
import sys
from typing import Any, NamedTuple

from ssdcache._enable import patches, state

_LISTS = ("files", "filenames", "paths", "path", "manifest_filepaths")


_LONGEST_LINE = 8192


class _Swap(NamedTuple):
    """A call of a native reader, and the drop-in's outputs that the script got instead."""

    kind: Any
    arguments: dict[str, Any]
    outputs: list[Any]


def install() -> None:
    patches.when_imported("nvidia.dali", _patch)


def _patch(dali: Any) -> None:
    older = (kind for name, kind in vars(dali.ops).items() if name.endswith("Reader"))
    newer = vars(dali.ops.readers).values() if hasattr(dali.ops, "readers") else ()
    for kind in (*newer, *older):
        for base in getattr(kind, "__mro__", ())[:-1]:
            patches.wrap(base, "__init__", _init)
            patches.wrap(base, "__call__", _call)
    patches.wrap(dali.pipeline.Pipeline, "serialize", _serialize)


def _init(real: Any) -> Any:
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        vars(self).setdefault("_ssdcache_arguments", dict(options))
        real(self, *arguments, **options)

    return __init__


def _call(real: Any) -> Any:
    def __call__(self: Any, *inputs: Any, **options: Any) -> Any:
        given = vars(self).get("_ssdcache_arguments", {}) | options
        arguments = {name: value for name, value in given.items() if not name.startswith("_")}
        if state.current and not inputs and _is_under_a_root(arguments):
            with state.unpatched():
                outputs = _swapped(type(self), arguments, state.current)
                if not outputs:
                    return real(self, **options)
                return outputs if len(outputs) > 1 else outputs[0]
        return real(self, *inputs, **options)

    __call__.autograph_info__ = None  # type: ignore[attr-defined]  # conditionals leave it alone
    return __call__


def _is_under_a_root(arguments: dict[str, Any]) -> bool:
    root = arguments.get("file_root")
    folder = os.fspath(root) if isinstance(root, str | os.PathLike) else ""
    paths = [f"{folder}/file"] if folder else []
    for value in map(arguments.get, _LISTS):
        for name in [*value[:1], *value[-1:]] if isinstance(value, list | tuple) else [value]:
            if isinstance(name, str | os.PathLike):
                paths.append(os.path.join(folder, name))
    if isinstance(listed := arguments.get("file_list"), str | os.PathLike):
        with contextlib.suppress(OSError, ValueError), open(listed, "rb") as file:
            first = os.fsdecode(file.readline(_LONGEST_LINE).strip())  # a label does no harm
            paths.append(os.path.join(folder or os.path.dirname(listed), first))
    return any(map(state.locate, paths))


def _swapped(kind: Any, arguments: dict[str, Any], current: state.State) -> list[Any] | None:
    from nvidia.dali import __version__
    from nvidia.dali.pipeline import Pipeline

    from ssdcache.dali import readers
    from ssdcache.dali._internals import has_known_internals
    from ssdcache.dali._versions import tested

    pipeline, name = Pipeline.current(), kind.__name__.removesuffix("Reader")
    if pipeline is None or hasattr(pipeline, "_ssdcache_stays_native") or not current.cache:
        return None
    if name not in readers.__all__:
        reason = "it has no drop-in"
    elif "nvidia.dali.plugin.tf" in sys.modules:
        reason = "the TensorFlow plugin serializes its pipeline"
    elif getattr(pipeline, "_debug_on", False):
        reason = "its pipeline is in debug mode"
    elif not has_known_internals(pipeline):
        reason = f"the internals of DALI {__version__} differ from those of {tested('and')}"
    elif pipeline._checkpoint and b'"ssdcache"' not in pipeline._checkpoint:
        reason = "its pipeline resumes from a checkpoint that was saved without ssdcache"
    else:
        original, swaps = vars(pipeline).get("_ssdcache_swaps", (type(pipeline), []))
        was_plain = not hasattr(pipeline, "_ssdcache")
        # Left to itself, a drop-in keeps samples near, yet follows a native reader beside it.
        placement = "native" if current.plan.placement == "native" else None
        ours: dict[str, Any] = {"cache": current.cache, "placement": placement}
        ours |= {"_is_swapped": True} if name == "Webdataset" else {}
        try:
            found = getattr(readers, name)(**arguments, **ours)()
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            reason = f"its drop-in refuses: {str(error).rstrip('.')}"
            if was_plain:
                pipeline.__class__ = original
        else:
            outputs = list(found) if isinstance(found, list | tuple) else [found]
            pipeline._ssdcache_swaps = original, [*swaps, _Swap(kind, arguments, outputs)]
            return outputs
    current.job.say_once(f"DALI's {name} reader stays native, without prefetching, since {reason}.")
    return None


def _serialize(real: Any) -> Any:
    def serialize(self: Any, *arguments: Any, **options: Any) -> Any:
        from ssdcache.dali._internals import has_known_internals

        if not has_known_internals(self):
            return real(self, *arguments, **options)
        is_defined_now = not (self._py_graph_built or self._graph_out)
        if is_defined_now:
            self._ssdcache_stays_native = True
        has_swaps = hasattr(self, "_ssdcache_swaps")
        if state.current and (has_swaps or is_defined_now):
            state.current.job.say_once(
                "A serialized DALI pipeline stays native, without prefetching."
            )
        with state.unpatched():
            return real(_native_twin(self) if has_swaps else self, *arguments, **options)

    return serialize


def _native_twin(pipeline: Any) -> Any:
    """Return a copy of a pipeline in which each swapped reader is the native one again."""
    from nvidia.dali.data_node import DataNode

    original, swaps = pipeline._ssdcache_swaps
    twin = object.__new__(original)
    vars(twin).update(vars(pipeline), _pipe=None, _py_pool=None, _sinks=[], _transfer_ops={})
    twin._py_graph_built = twin._backend_prepared = twin._built = False
    twin._conditionals_enabled = False  # the branches are in the graph already
    native: dict[str, Any] = {}

    def node_for(node: Any) -> Any:
        if not isinstance(node, DataNode):
            return node
        new = copy.copy(native.get(node.name, node))
        new.device = node.device
        if node.name not in native:
            new.source = operator_for(node.source)
        return new

    @functools.cache
    def operator_for(operator: Any) -> Any:
        new = copy.copy(operator)
        new._spec, new._inputs = operator.spec.copy(), list(map(node_for, operator.inputs))
        for number in range(new.spec.NumInput()):
            if (name := new.spec.InputName(number)) in native:
                new.spec.RenameInput(number, native[name].name)
        return new

    with twin:
        for kind, arguments, outputs in swaps:
            inputs = {k: node_for(v) for k, v in arguments.items() if isinstance(v, DataNode)}
            inputs["name"] = arguments.get("name")
            found = kind(**{k: v for k, v in arguments.items() if k not in inputs})(**inputs)
            nodes = found if isinstance(found, list) else [found]
            native |= {ours.name: theirs for ours, theirs in zip(outputs, nodes)}
    twin._sinks += [node_for(node) for node in pipeline._sinks if node.name not in native]
    twin._graph_out = list(map(node_for, pipeline._graph_out or pipeline._graph_outputs))
    return twin
