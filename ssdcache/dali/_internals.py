"""What the drop-ins rely on inside DALI. A version that differs is refused, not guessed at."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from ssdcache.dali import _versions

# Where each method lives, and its first parameters after `self`. Any others must be optional.
_METHODS = {
    "pipeline.Pipeline._setup_input_callbacks": "",
    "pipeline.Pipeline._disable_pruned_external_source_instances": "",
    "pipeline.Pipeline._start_py_workers": "",
    "pipeline.Pipeline._run_input_callbacks": "",
    "pipeline.Pipeline._restore_state_from_checkpoint": "",
    "pipeline.Pipeline._get_checkpoint": "iterator_data",
    "pipeline.Pipeline._check_api_type_scope": "type",
    "external_source._ExternalSourceGroup.feed": "pipeline callback_out batch_size",
    "external_source._ExternalSourceGroup.callback_args": "idx_in_batch epoch_idx batch_size lead",
    "_multiproc.pool.Observer.__init__": "mp processes task_queues result_queue",
}
_ATTRIBUTES = """
    _api_type _batches_to_consume _checkpoint _consumer_epoch_idx _consumer_iter _cpu_queue_size
    _enable_checkpointing _epoch_idx _exec_async _exec_separated _gpu_queue_size _graph_out
    _graph_outputs _input_callbacks _is_restored_from_checkpoint _iterator_data _last_iter
    _max_batch_size _ops _pipe _py_graph_built _py_num_workers _py_pool _py_start_method
"""
_IN_BACKEND = """
    ExternalContextCheckpoint IsDriverInitialized OpSchema.HasRandomSeedArg OpSchema.Name
    TensorListCPU._make_copy
"""
# We replace these outright, so they must touch no state that ours leave out.
_REPLACED = ("_get_checkpoint", "_restore_state_from_checkpoint")


def has_known_internals(pipeline: Any) -> bool:
    return not any(_differences(pipeline))


def require_known_internals(pipeline: Any) -> None:
    from nvidia.dali import __version__

    if differences := list(_differences(pipeline)):
        raise RuntimeError(
            f"ssdcache's readers cannot run on DALI {__version__}, whose internals differ from "
            f"those of {_versions.tested('and')}: {'; '.join(differences)}. Install one of those "
            "versions, upgrade ssdcache, or give ssdcache.dali.Source to fn.external_source, "
            "which needs no internals."
        )


def _differences(pipeline: Any) -> Iterator[str]:
    from nvidia.dali import Pipeline, backend

    for path, expected in _METHODS.items():
        module, owner, name = f"nvidia.dali.{path}".rsplit(".", 2)
        method = getattr(getattr(sys.modules.get(module), owner, None), name, None)
        if method is None:
            yield f"{owner}.{name} is missing"
            continue
        _, *parameters = inspect.signature(method).parameters.values()
        known = len(expected.split())
        is_same = [one.name for one in parameters[:known]] == expected.split()
        if not is_same or any(one.default is one.empty for one in parameters[known:]):
            yield f"{owner}.{name} takes other arguments"
    for name in _ATTRIBUTES.split():
        if not hasattr(pipeline, name):
            yield f"Pipeline.{name} is missing"
    for path in _IN_BACKEND.split():
        owner, _, name = path.rpartition(".")
        if not hasattr(getattr(backend, owner, None) if owner else backend, name):
            yield f"{path} is missing"
    queue = getattr(sys.modules.get("nvidia.dali._multiproc.shared_queue"), "ShmQueue", None)
    if not queue or not {"lock", "cv_not_empty"} <= set(queue.__init__.__code__.co_names):
        yield "ShmQueue has other locks"
    for name in filter(vars(Pipeline).get, _REPLACED):
        for used in getattr(Pipeline, name).__code__.co_names:
            if used.startswith("_") and used not in _ATTRIBUTES.split():
                yield f"Pipeline.{name} also uses {used}"
