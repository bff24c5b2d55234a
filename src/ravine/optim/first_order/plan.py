"""Sort a group's parameters into batches that one call can update."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import memory, shards
from .batches import Batch, CpuBatch, DeviceBatch, States
from .recipe import COUNTERS, Group, Recipe


class Plan:
    """A list of parameters, sorted into batches and the rest."""

    def __init__(self, params: Sequence[Tensor], states: States, keys: Sequence[str]) -> None:
        self.params, self.keys = list(params), tuple(keys)
        alike: dict[Any, list[Tensor]] = defaultdict(list)
        for param in params:
            alike[_batch_key(param, states, keys)].append(param)
        self.rest: list[Tensor] = alike.pop(None, [])
        self.batches: list[Batch] = [key[0](each, states, keys) for key, each in alike.items()]

    def refresh(self, params: Sequence[Tensor], states: States, keys: Sequence[str]) -> bool:
        """Follow any tensors that have moved. False if more has changed, and the plan is void."""
        return (
            keys == self.keys
            and len(params) == len(self.params)
            and all(map(operator.is_, params, self.params))
            and all(batch.refresh(states) for batch in self.batches)
        )

    def update(self, recipe: Recipe, group: Group) -> list[Tensor]:
        """Step the batches, and return the parameters that still have a gradient to apply."""
        left = self.rest.copy()
        for batch in self.batches:
            left += batch.update(recipe, group)
            batch.release()
        if not left:
            return left
        waiting = {id(param) for param in left if param.grad is not None}
        # In the group's order, so that all ranks make any collective calls in the same one.
        return [param for param in self.params if id(param) in waiting] if waiting else []

    def can_improve(self, states: States) -> bool:
        """Whether any of the rest could now join a batch."""
        return any(p.grad is not None and _batch_key(p, states, self.keys) for p in self.rest)


def _batch_key(param: Tensor, states: States, keys: Sequence[str]) -> tuple[Any, ...] | None:
    """The kind of batch, and all that its members share. None if no batch can take this one."""
    theta, state = shards.local(param, param), states.get(param, {})
    kind = next((kind for kind in (CpuBatch, DeviceBatch) if kind.holds(theta)), None)
    if kind is None or not memory.is_packed(theta):
        return None
    ready = all(
        kind.counts_with(state.get(key))
        if key in COUNTERS
        else kind.fits(shards.local(state.get(key), param), theta)
        for key in keys
    )
    if not ready:
        return None
    counters = [(state[key].dtype, state[key].device) for key in keys if key in COUNTERS]
    return kind, shards.is_sharded(param), theta.device, theta.dtype, *counters
