"""Batches of parameters for the kernel, checked at each step in a few bulk calls.

Looking at each tensor from Python would cost several times the update of a small one.
"""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from . import kernel, memory
from .memory import States
from .recipe import Recipe

_address, _gradient = Tensor.data_ptr, operator.attrgetter("grad")


class Plan:
    """A list of parameters, sorted into batches for the kernel and the rest."""

    def __init__(self, params: Sequence[Tensor], states: States, keys: Sequence[str]) -> None:
        self.params, self.keys = list(params), tuple(keys)
        self.rest: list[Tensor] = []
        by_types = defaultdict(list)
        for param in params:
            if memory.is_ready(param, states, keys):
                state = [states[param][key] for key in keys]
                by_types[memory.real_types([param, param, *state])].append(param)
            else:
                self.rest.append(param)
        self.batches = [_Batch(batch, states, keys, types) for types, batch in by_types.items()]

    def refresh(self, params: Sequence[Tensor], states: States, keys: Sequence[str]) -> bool:
        """Follow any tensors that have moved. False if more has changed, and the plan is void."""
        return (
            keys == self.keys
            and len(params) == len(self.params)
            and all(map(operator.is_, params, self.params))
            and all(batch.refresh(states) for batch in self.batches)
        )


class _Batch:
    """Parameters of one type. No address is used unless it was read again in the same step."""

    def __init__(
        self,
        params: list[Tensor],
        states: States,
        keys: Sequence[str],
        dtypes: tuple[torch.dtype, ...],
    ) -> None:
        self.params, self.dtypes = params, dtypes
        self.getters = [operator.itemgetter(key) for key in keys]
        tensors = self._tensors(states)
        self.layouts, self.lengths = _guard(tensors), np.array([each.nbytes for each in tensors])
        self.sizes = np.array([memory.real_size(param) for param in params])
        self.table = np.zeros((len(params), len(dtypes)), np.int64)  # rows of θ, g and the state
        self._place([*map(_address, tensors)])
        self._select()

    def refresh(self, states: States) -> bool:
        try:
            tensors = self._tensors(states)
        except (KeyError, TypeError):  # some state was removed
            return False
        if not self.layouts.check(*tensors):
            return False
        addresses = [*map(_address, tensors)]
        return addresses == self.addresses or self._place(addresses)

    def update(self, recipe: Recipe) -> list[Tensor]:
        """Take a step, and return the parameters whose gradients the kernel cannot read."""
        addresses = self._gradient_addresses()
        if addresses is None:
            self._select()
            addresses = [_address(_gradient(param)) for param in self.active]
        table = self.table[self.rows] if self.idle else self.table
        table[:, 1] = addresses
        sizes, total = self.active_sizes, self.total
        kernel.launch(recipe, self.dtypes, table, sizes, total, in_order=self.in_order)
        torch.autograd.graph.increment_version(self.active)  # so autograd notices stale graphs
        return self.idle

    def _tensors(self, states: States) -> list[Tensor]:
        tensors = self.params.copy()
        if self.getters:
            own_states = [*map(states.get, self.params)]
            for getter in self.getters:
                tensors += map(getter, own_states)  # type: ignore[arg-type]
        return tensors

    def _place(self, addresses: list[int]) -> bool:
        """Enter the addresses of θ and the state. False if the memory of any has been freed."""
        self.addresses, starts = addresses, np.array(addresses, np.int64)
        columns = starts.reshape(-1, len(self.params)).T
        self.table[:, 0], self.table[:, 2:] = columns[:, 0], columns[:, 1:]
        # Tensors that share memory take their turns, as they do in torch.
        order = starts.argsort()
        self.in_order = bool(((starts + self.lengths)[order][:-1] > starts[order][1:]).any())
        return 0 not in addresses

    def _select(self) -> None:
        """Find the parameters whose gradients line up with them."""
        grads = [*map(_gradient, self.params)]
        fits = [*map(memory.lines_up, grads, self.params)]
        self.active = [*itertools.compress(self.params, fits)]
        self.idle = [*itertools.compress(self.params, map(operator.not_, fits))]
        self.gradient_layouts = _guard([*itertools.compress(grads, fits)])
        self.rows = np.flatnonzero(fits)
        self.active_sizes = self.sizes[self.rows]
        self.total = int(self.active_sizes.sum())

    def _gradient_addresses(self) -> list[int] | None:
        """None if the last selection no longer holds."""
        grads = [*map(_gradient, self.active)]
        if not self.gradient_layouts.check(*grads):
            return None
        if self.idle and any(p.grad is not None and memory.lines_up(p.grad, p) for p in self.idle):
            return None
        addresses = [*map(_address, grads)]
        return addresses if all(addresses) else None


def _guard(tensors: Sequence[Tensor]) -> TensorGuards:
    """torch's own check, in one call, that tensors keep their classes, types, sizes and strides."""
    return TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    )
