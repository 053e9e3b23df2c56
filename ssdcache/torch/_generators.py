"""The random generators that a sampler may draw from, as part of a loader's saved state."""

import contextlib
import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

#: By name: "global" is torch's, "python" and "numpy" are those modules', "own" is the sampler's.
#: Each is a tensor or text, which `torch.load` takes with `weights_only`.
States = dict[str, Any]


class Generators:
    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def states(self) -> States:
        states: States = {
            "global": torch.get_rng_state(),
            "python": json.dumps(random.getstate()),
            "numpy": json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist),
        }
        return states | ({"own": own.get_state()} if (own := self._torchs("own")) else {})

    def drawn_from(self, before: States) -> States:
        """Return the earlier states of those that have moved since."""
        now = self.states()
        return {name: state for name, state in before.items() if not _is_same(state, now.get(name))}

    def restore(self, states: States) -> None:
        for name, state in states.items():
            if name == "python":
                version, words, gauss = json.loads(state)
                random.setstate((version, tuple(words), gauss))
            elif name == "numpy":
                np.random.set_state(json.loads(state))
            elif (generator := self._torchs(name)) and state is not None:
                generator.set_state(state.cpu())

    @contextlib.contextmanager
    def rewound(self, states: States) -> Iterator[None]:
        """Go back for a while. The sampler's own generator then stays where that has left it."""
        shared = self.states()
        shared.pop("own", None)
        self.restore(states)
        try:
            yield
        finally:
            self.restore(shared)

    def seeds(self) -> dict[str, int]:
        torchs = {name: self._torchs(name) for name in ("global", "own")}
        return {name: one.initial_seed() for name, one in torchs.items() if one}

    def seeded_alike(self, states: States, seeds: dict[str, int]) -> States:
        """Return those of another rank's states that stem from the seeds that this rank has.

        Python's and NumPy's generators do not tell their seeds, so they go by torch's.
        """
        alike = {name for name, seed in self.seeds().items() if seeds.get(name) == seed}
        if "global" in alike:
            alike |= {"python", "numpy"}
        return {name: state for name, state in states.items() if name in alike}

    def _torchs(self, name: str) -> torch.Generator | None:
        if name == "global":
            return torch.default_generator
        own = getattr(self._sampler, "generator", None)
        return own if isinstance(own, torch.Generator) else None


def _is_same(state: Any, other: Any) -> bool:
    if isinstance(state, torch.Tensor) and isinstance(other, torch.Tensor):
        return state.equal(other)
    return isinstance(state, str) and state == other
