"""The arguments that all the drop-ins share, and adding a drop-in to its pipeline."""

import functools
from collections.abc import Sequence
from typing import Any

from ssdcache._base import parse
from ssdcache._base.location import AnyPath
from ssdcache._cache import Cache, handle_of
from ssdcache._dataset import Dataset, Indexed, make_dataset
from ssdcache._order.schedule import ReaderSchedule, UnpairedSchedule, require_same, resume_as_saved
from ssdcache.dali._contents import Contents
from ssdcache.dali._drop_ins import FINGERPRINT, DropIn, DropIns, identity
from ssdcache.dali._native import Define, file_indices
from ssdcache.dali._pipeline import current_pipeline
from ssdcache.dali._source import EndlessSource
from ssdcache.dali._transport import Annotation

_PLACEMENTS = ("nearby", "fixed", "none", "native")


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """As in DALI, an argument that is None takes its default."""
    return {name: value for name, value in arguments.items() if value is not None}


class Options:
    """The arguments that every reader takes. Those that only tune native I/O have no effect."""

    _shuffles_combine = False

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
        parallel: bool | None = None,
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
        if global_shuffle and (sticks or (own_shuffle and not self._shuffles_combine)):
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
        self._native_order = shard | given(
            {"random_shuffle": own_shuffle, "initial_fill": initial_fill, "seed": seed}
            # DALI 1.53's webdataset reader refuses even False.
            | {"shuffle_after_epoch": global_shuffle or None, "stick_to_shard": sticks}
            | {"shuffle_after_epoch_seed": shuffle_after_epoch_seed, "pad_last_batch": self._pad}
        )
        self._placement = placement or None
        if not placement or placement == "native":
            placement = "nearby" if global_shuffle else "fixed"
        if seed is None or seed < 0:
            seed = self._pipeline.seed
        is_repeatable = global_shuffle or seed is not None
        self._may_pair = is_repeatable and self._placement != "native"
        if not (own_shuffle and not global_shuffle and placement == "fixed"):
            # Every rank must draw the same order, but scripts seed each one differently.
            seed = shuffle_after_epoch_seed
        self._order: dict[str, Any] = {**shard, "placement": placement}
        self._shuffle = own_shuffle or global_shuffle
        self._seed, self._start_epoch = seed or 0, start_epoch
        self._mmap = not parse.switch(dont_use_mmap, "dont_use_mmap")
        self._depth = parse.count(prefetch_queue_depth, "prefetch_queue_depth")
        self._name, self._cache = name, cache
        self._parallel = None if parallel is None else parse.switch(parallel, "parallel")
        self.threads: int = max(1, self._pipeline.num_threads or 1)
        self.has_checkpoints = DropIns.of(self._pipeline).has_checkpoints

    @property
    def cache(self) -> Cache:
        if self._cache is None:
            self._cache = Cache()
        return self._cache

    def dataset(self, root: AnyPath | None, file_list: AnyPath | None, *rest: Any) -> Dataset:
        return make_dataset(root, file_list or None, *rest, self._cache, ahead=True)

    def can_resume(self, data: Indexed) -> bool:
        """Tell whether the pipeline's checkpoint, if it has one, is of these samples."""
        saved = DropIns.of(self._pipeline).next_saved_state()
        return not saved or saved["identity"][FINGERPRINT] == data.fingerprint

    def add(
        self,
        data: Indexed,
        contents: Contents,
        annotations: Sequence[Annotation] = (),
        native_indices: Define | None = None,
    ) -> DropIn:
        if not self._mmap:
            handle_of(data.cache).stop_mapping()
        drop_ins = DropIns.of(self._pipeline)
        seed, start_epoch = self._seed, self._start_epoch
        if saved := drop_ins.next_saved_state():
            seed, start_epoch = saved["identity"]["seed"] or 0, saved["start_epoch"]
        schedule = (ReaderSchedule if self._may_pair else UnpairedSchedule)(
            drop_ins.partner_of(data) if self._shuffle else data,
            self._pipeline.max_batch_size,
            shuffle=self._shuffle,
            seed=seed,
            **self._order,
        )
        if saved:
            resume_as_saved(schedule, saved["identity"])
        reader = EndlessSource(data, schedule, start_epoch, self._pad, contents)
        if saved:
            require_same(saved["identity"], identity(reader))
        drop_in = DropIn(
            reader,
            name=self._name,
            parallel=self._parallel,
            placement=self._placement,
            native_indices=native_indices or functools.partial(file_indices, len(data)),
            native_arguments=self._native_order,
            saved=saved,
            annotations=annotations,
        )
        drop_ins.add(drop_in, self._depth)
        return drop_in


class ShardOptions(Options):
    """For shards, `shuffle_after_epoch` only reorders them, and may go with `random_shuffle`."""

    _shuffles_combine = True
