"""What is enabled in this process, as `_predict` sees it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch.utils.data._utils import worker

from ssdcache._cache import Cache, handle_of
from ssdcache._enable import copies, state


class EnabledInterceptor:
    largest_copy = copies.SMALL

    def __init__(self, current: state.State) -> None:
        self.scope = self._state = current

    @property
    def cache(self) -> Cache | None:
        return self._state.cache

    @property
    def is_finished(self) -> bool:
        return self._state.is_finished

    def wanted(self, paths: list[str]) -> list[str]:
        return self._state.wanted(paths)

    def local_name(self, path: str) -> AbstractContextManager[str]:
        return copies.local_name(self._state, path)

    def explain(self, reason: str) -> None:
        self._state.explain(reason)
        if cache := self._state.cache:
            handle_of(cache).latest.state.is_unforeseen = True

    def begin_dry_run(self, redirect: Callable[[str], str], in_c: Callable[[str], str]) -> None:
        state.begin_dry_run(redirect, in_c)

    def become_a_worker(self) -> None:
        """Many datasets work only after `worker_init_fn`, or ask which worker they are."""
        iterator = state.this_thread.drawing  # the fork has left only the thread that was drawing
        if count := getattr(iterator, "_num_workers", 0):
            seed, dataset = iterator._base_seed, iterator._dataset
            worker._worker_info = worker.WorkerInfo(
                id=0, num_workers=count, seed=seed, dataset=dataset
            )
            if iterator._worker_init_fn:
                iterator._worker_init_fn(0)

    def bytes_read(self) -> int:
        return self._state.hook.count()

    def unpatched(self) -> AbstractContextManager[None]:
        return state.unpatched()
