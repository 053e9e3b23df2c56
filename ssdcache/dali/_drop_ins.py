"""The drop-ins of one pipeline: which order each takes, and what a checkpoint says of them."""

import functools
import json
import logging
import re
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ssdcache._cache import runtime_of
from ssdcache._dataset import Indexed
from ssdcache._order.schedule import identity_of, require_same, unpair
from ssdcache._prefetch.window import reach_of
from ssdcache.dali._native import (
    Define,
    NativeOrder,
    is_native_reader,
    seed_placeholder,
    seeds_drawn,
)
from ssdcache.dali._source import BatchIndices, EndlessSource, root_of
from ssdcache.dali._transport import Annotation

log = logging.getLogger("ssdcache")

_CHECKPOINT_FORMAT = 1
FINGERPRINT = "list of files (its fingerprint)"


@dataclass
class DropIn:
    """One call of a drop-in. Only its `reader` goes to the workers."""

    reader: EndlessSource
    name: str | None
    parallel: bool | None  #: as the user gave it
    placement: str | None  #: as the user gave it
    native_indices: Define
    native_arguments: dict[str, Any]
    saved: dict[str, Any] | None  #: its part of the checkpoint that the pipeline resumes from
    annotations: Sequence[Annotation]  #: the outputs that follow those which `reader` reads
    nodes: list[Any] = field(default_factory=list)  #: the outputs of its external source
    #: The first of these in the graph stands where the native reader would.
    anchors: list[Any] = field(default_factory=list)
    native: NativeOrder | None = None
    next_pass: int | None = None  #: the position at which its next pass begins, once one has

    def ends_in(self, node: Any, argument_inputs: Iterable[Any]) -> None:
        """Note a later operator that takes the native reader's argument inputs, sorted by name."""
        from nvidia.dali.data_node import DataNode

        self.anchors = [node.source]
        # DALI deals out default seeds in the order in which it walks these.
        node.source._inputs[:0] = [one for one in argument_inputs if isinstance(one, DataNode)]

    def meta(self) -> dict[str, int]:
        if self.native:
            return self.native.meta()
        count, schedule = len(self.reader.data), self.reader.schedule
        return {
            "epoch_size": count,
            "epoch_size_padded": -(-count // schedule.num_shards) * schedule.num_shards,
            "number_of_shards": schedule.num_shards,
            "shard_id": schedule.shard_id,
            # Always: every epoch is filled to whole batches, and a shard's size never changes.
            "pad_last_batch": 1,
            "stick_to_shard": 1,
        }

    def epoch_size(self) -> int:
        return self.meta()["epoch_size_padded" if self.reader.pad else "epoch_size"]


class DropIns:
    """The drop-ins of one pipeline, in the order of their definition.

    A *position* counts the pipeline's batches since the start of training, as a native reader does.
    DALI's own counts start again whenever another external source ends an epoch.
    """

    def __init__(self, checkpoint: bytes | None, makes_checkpoints: bool) -> None:
        self.has_checkpoints = makes_checkpoints or checkpoint is not None
        self.added: list[DropIn] = []
        self.fed = 0  #: the position of the next batch to enter the pipeline
        self.epoch_start = 0  #: the position of DALI's iteration 0
        self._checkpoint = checkpoint

    @classmethod
    def of(cls, pipeline: Any) -> "DropIns":
        return pipeline._ssdcache  # type: ignore[no-any-return]

    def named(self) -> dict[str, DropIn]:
        return {one.name: one for one in self.added if one.name is not None}

    def partner_of(self, data: Indexed) -> Indexed:
        """Return the dataset whose homes a new shuffled reader takes: the first of its length.

        Native readers of equal length stay in step whatever their files are called.
        """
        shuffled = (one.reader.data for one in self.added if one.reader.schedule.shuffle)
        return next((other for other in shuffled if len(other) == len(data)), data)

    def add(self, drop_in: DropIn, depth: int) -> None:
        from nvidia.dali import fn

        if drop_in.name in self.named():
            raise ValueError(f"Two readers in the pipeline are both named {drop_in.name!r}.")
        drop_in.nodes = fn.external_source(
            drop_in.reader,
            num_outputs=len(drop_in.reader.contents.types) + len(drop_in.annotations),
            batch=True,
            batch_info=True,
            parallel=True,
            prefetch_queue_depth=depth,
        )
        drop_in.anchors = [node.source for node in drop_in.nodes]
        self.added.append(drop_in)

    def choose_orders(self, pipeline: Any) -> None:
        """Settle who follows DALI's order, now that the whole graph is known."""
        operators = pipeline._ops
        places = {id(operator): place for place, operator in enumerate(operators)}
        used = [one for one in self.added if any(id(op) in places for op in one.anchors)]
        beside_native = any(map(is_native_reader, operators))
        native_is_near = beside_native or any(one.placement == "native" for one in used)
        for one in used:
            follows = native_is_near and not one.placement and not one.reader.start_epoch
            one.reader.is_native = follows or one.placement == "native"
            # Released versions kept their own order beside a native reader. Its checkpoint is the
            # one that says where the pipeline is, so we join it there.
            if one.saved and ("native" in one.saved or not (follows and beside_native)):
                what = 'choice of placement="native"'
                require_same({what: "native" in one.saved}, {what: one.reader.is_native})
            if one.reader.is_native:
                unpair(one.reader.schedule)
            elif native_is_near:
                _warn_of_own_order(one)
        placeholders = 0
        for place, number in sorted(
            (min(places[id(op)] for op in one.anchors if id(op) in places), number)
            for number, one in enumerate(used)
            if one.reader.is_native
        ):
            self._follow_dali(
                used[number], pipeline, seeds_drawn(operators[: place + placeholders])
            )
            if "seed" not in used[number].native_arguments:  # or later operators would get its seed
                operators.insert(place + placeholders, seed_placeholder(placeholders))
                placeholders += 1

    def _follow_dali(self, drop_in: DropIn, pipeline: Any, seeds_before: int) -> None:
        steps = len(drop_in.reader.schedule)
        drop_in.native = NativeOrder(
            functools.partial(drop_in.native_indices, **drop_in.native_arguments),
            pipeline,
            seeds_before,
            reach=reach_of(drop_in.reader.schedule),
            prefetch=drop_in.reader.data.prefetch,
        )
        # Weak, or the twin would die with the graph's cycles: perhaps in a fork, without threads.
        owner, order = weakref.proxy(self), weakref.proxy(drop_in.native)
        group = drop_in.nodes[0].source._group

        def callback_args(_: None, epoch_idx: int, lead: int = 0) -> tuple[BatchIndices]:
            position = owner.epoch_start + group.current_iter + lead
            epoch, step = divmod(position, steps)
            return (BatchIndices(epoch, step, order.batch(position), is_planned=False),)

        group.callback_args = callback_args

    def start(self, iteration: int) -> None:
        """Start the native orders where the checkpoint, if any, left them."""
        self.fed = iteration
        for one in self.added:
            if one.native:
                saved = (one.saved or {}).get("native", {"position": iteration, "state": ""})
                self.fed = saved["position"]
                one.native.start(self.fed, bytes.fromhex(saved["state"]) or None)
        self.epoch_start = self.fed - iteration

    def begin_passes(self, position: int) -> None:
        """Check the source again for each reader whose epoch begins with the batch now asked for.

        Not when that batch is read: DALI does so before the script has left the epoch before, and
        so before it rewrites any files.
        """
        due = [one for one in self.added if one.next_pass is None or one.next_pass <= position]
        for runtime in {runtime_of(one.reader.data.cache) for one in due}:
            runtime.begin_pass()
        for one in due:
            steps = len(one.reader.schedule)
            resumed_at = position % steps if one.next_pass is None else 0
            one.next_pass = position - resumed_at + steps

    def end_passes(self, position: int) -> None:
        """Without padding, DALI's order has epochs of varying length. An iterator knows which."""
        for one in self.added:
            if one.next_pass is not None:
                one.next_pass = position

    def forget_before(self, position: int) -> None:
        for one in self.added:
            if one.native:
                one.native.forget_before(position)

    def next_saved_state(self) -> dict[str, Any] | None:
        """Return what the pipeline's checkpoint says about the reader that is being defined."""
        if self._checkpoint is None:
            return None
        match = re.search(rb'"ssdcache": "([0-9a-f]*)"', self._checkpoint)
        saved = json.loads(bytes.fromhex(match[1].decode())) if match else {}
        if saved.get("format") != _CHECKPOINT_FORMAT or len(saved["readers"]) <= len(self.added):
            raise ValueError(
                "The checkpoint was not saved from a pipeline with this ssdcache reader. "
                "Leave it out and pass start_epoch= to the reader instead."
            )
        return saved["readers"][len(self.added)]  # type: ignore[no-any-return]

    def state(self, position: int) -> str:
        """Return the text for the "ssdcache" key of a checkpoint's pipeline data.

        It is JSON, in hex. A reader in DALI's own order adds `native`: its position, and DALI's
        checkpoint of that order.
        """
        readers = []
        for one in self.added:
            saved = {"start_epoch": one.reader.start_epoch, "identity": identity(one.reader)}
            if one.native:
                saved["native"] = {"position": position, "state": one.native.state(position).hex()}
            readers.append(saved)
        return json.dumps({"format": _CHECKPOINT_FORMAT, "readers": readers}).encode().hex()


def identity(reader: EndlessSource) -> dict[str, Any]:
    return {
        FINGERPRINT: reader.data.fingerprint,
        **identity_of(reader.schedule),
        "batch size": reader.schedule.batch_size,  # DALI's iterators save counts of samples
    }


def _warn_of_own_order(drop_in: DropIn) -> None:
    log.warning(
        "The reader of %s was given a placement or a start_epoch, so it is not in step with "
        "the reader in its pipeline that has DALI's own order. If their samples go together, "
        "as images and their masks do, leave those arguments out.",
        root_of(drop_in.reader.data),
    )
