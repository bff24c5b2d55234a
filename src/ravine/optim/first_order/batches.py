"""Parameters that are updated together, and checked at each step in a few bulk calls.

Looking at each tensor from Python would cost several times the update of a small one.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from . import codegen, devices, kernel, memory, shards
from .recipe import COUNTERS, Group, Recipe
from .snapshot import Snapshot

States = Mapping[Tensor, dict[str, Any]]

_address, _gradient = Tensor.data_ptr, operator.attrgetter("grad")


class Batch:
    """Parameters of one device and type, whose state lines up with them.

    `tensors` is every θ, then each kind of state in turn. Of a sharded tensor it holds this
    rank's part. `active` are the parameters whose gradients line up too, and `idle` the others.
    """

    tensors: list[Tensor]
    states: list[Any]

    def __init__(self, params: list[Tensor], states: States, keys: Sequence[str]) -> None:
        self.params, self.keys, self.sharded = params, keys, shards.is_sharded(params[0])
        self.getters = [operator.itemgetter(key) for key in keys]
        self._gather(states)
        self.layouts, self.snapshot = _guard(self.tensors), Snapshot(self.tensors)
        self._select()

    @staticmethod
    def holds(tensor: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def counts_with(tensor: Any) -> bool:
        raise NotImplementedError

    @classmethod
    def fits(cls, tensor: Any, theta: Tensor) -> bool:
        return cls.holds(tensor) and memory.is_alike(tensor, theta)

    def update(self, recipe: Recipe, group: Group) -> list[Tensor]:
        """Take a step, and return the parameters that were left out of it."""
        raise NotImplementedError

    def refresh(self, states: States) -> bool:
        """Read the tensors again. False if any has changed its kind or layout."""
        try:
            self._gather(states)
        except (KeyError, TypeError):  # some state was removed
            return False
        if self.snapshot.matches(self.tensors):
            return True
        usable = self.layouts.check(*self.tensors) and self._follow()
        if usable:
            self.snapshot = Snapshot(self.tensors)
        return usable

    def release(self) -> None:
        """Hold no state between steps, so that any which is replaced or offloaded is freed."""
        self.tensors, self.states = [], []

    def _follow(self) -> bool:
        """Take note of tensors that may have moved. False if they can no longer be used."""
        return True

    def _gather(self, states: States) -> None:
        self.tensors = tensors = self.params.copy()
        self.states = [*map(states.get, self.params)] if self.keys else []
        for getter in self.getters:
            tensors += map(getter, self.states)
        if self.sharded:
            counts = [key in COUNTERS for key in ("param", *self.keys) for _ in self.params]
            rows = zip(tensors, itertools.cycle(self.params), counts)
            self.tensors = [t if counter else shards.local(t, p) for t, p, counter in rows]

    def _active_gradients(self) -> list[Any]:
        grads = [*map(_gradient, self.active)]
        return [*map(shards.local, grads, self.active)] if self.sharded else grads

    def _gradients(self) -> list[Tensor]:
        """Those of the active parameters, which are chosen again if any has changed its layout."""
        grads = self._active_gradients()
        woken = self.idle and any(p.grad is not None and self._is_active(p) for p in self.idle)
        return self._select() if woken or not self.gradient_layouts.check(*grads) else grads

    def _is_active(self, param: Tensor) -> bool:
        return self.fits(shards.local(param.grad, param), shards.local(param, param))

    def _select(self) -> list[Tensor]:
        self.chosen = [*map(self._is_active, self.params)]
        self.active = [*itertools.compress(self.params, self.chosen)]
        self.idle = [*itertools.compress(self.params, map(operator.not_, self.chosen))]
        grads = self._active_gradients()
        self.gradient_layouts = _guard(grads)
        return grads


class CpuBatch(Batch):
    """For the kernel. No address is used unless it was checked in the same step."""

    holds, counts_with = staticmethod(memory.is_plain), staticmethod(memory.is_counter)

    def __init__(self, params: list[Tensor], states: States, keys: Sequence[str]) -> None:
        super().__init__(params, states, keys)
        theta, *state = self.tensors[:: len(params)]
        self.dtypes = memory.real_types([theta, theta, *state])
        self.lengths = np.array([each.nbytes for each in self.tensors])
        self.table = np.zeros((len(params), len(self.dtypes)), np.int64)  # θ, g and the state
        self.gradient_addresses, self.itemsize = self.table[:, 1], theta.itemsize
        self.loop = codegen.NO_LOOP
        self._follow()

    def update(self, recipe: Recipe, group: Group) -> list[Tensor]:
        # This list keeps the gradients alive, should another thread drop them meanwhile.
        grads, table = [*map(_gradient, self.params)], self.table
        if self.idle or not self.snapshot.locate(grads, self.gradient_addresses, self.itemsize):
            grads, table = self._locate_through_torch()
        if recipe.settings != self.loop.settings:
            self.loop = codegen.compiled(recipe, self.dtypes)
        kernel.launch(self.loop, table, self.sizes, self.total, in_order=self.in_order)
        torch.autograd.graph.increment_version(self.active)  # so autograd notices stale graphs
        return self.idle

    def _locate_through_torch(self) -> tuple[list[Tensor], np.ndarray]:
        grads = self._gradients()
        if not all(addresses := [*map(_address, grads)]):  # the memory of one has been freed
            addresses = [*map(_address, grads := self._select())]
        table = self.table[self.rows]
        table[:, 1] = addresses
        return grads, table

    def _follow(self) -> bool:
        """Enter the addresses of θ and the state. False if the memory of any has been freed."""
        starts = np.array([*map(_address, self.tensors)], np.int64)
        columns = starts.reshape(-1, len(self.params)).T
        self.table[:, 0], self.table[:, 2:] = columns[:, 0], columns[:, 1:]
        # Tensors that share memory take their turns, as they do in torch.
        order = starts.argsort()
        self.in_order = bool(((starts + self.lengths)[order][:-1] > starts[order][1:]).any())
        return bool(starts.all())

    def _select(self) -> list[Tensor]:
        grads = super()._select()
        self.rows = np.flatnonzero(self.chosen)
        self.sizes = np.array([*map(memory.real_size, grads)], np.int64)
        self.total = int(self.sizes.sum())
        return grads


class DeviceBatch(Batch):
    """For an accelerator, whose engines take lists of tensors."""

    holds = staticmethod(devices.holds)

    @staticmethod
    def counts_with(tensor: Any) -> bool:
        return memory.is_counter(tensor) or (devices.holds(tensor) and tensor.ndim == 0)

    def update(self, recipe: Recipe, group: Group) -> list[Tensor]:
        theta = self.tensors[0]
        engine = devices.engine(recipe, group, theta)
        if engine is None:
            return self.params
        if grads := self._gradients():
            thetas, *state = self._columns(theta.device if engine is devices.fused else None)
            with torch.no_grad():
                engine(recipe, [thetas, grads, *state])
            torch.autograd.graph.increment_version(self.active)
        return self.idle

    def _columns(self, counting_on: torch.device | None) -> list[list[Tensor]]:
        """The active tensors, with the counters on the given device, or else on the CPU."""
        count = len(self.params)
        columns = [self.tensors[k : k + count] for k in range(0, len(self.tensors), count)]
        for key, column in zip(self.keys, columns[1:], strict=True):
            if key in COUNTERS:
                self._move_counters(key, column, counting_on)
        return [[*itertools.compress(c, self.chosen)] for c in columns] if self.idle else columns

    def _move_counters(self, key: str, column: list[Tensor], device: torch.device | None) -> None:
        place = (device, torch.float32) if device else (torch.device("cpu"), column[0].dtype)
        if (column[0].device, column[0].dtype) != place:
            for k, state in enumerate(self.states):
                state[key] = column[k] = column[k].to(*place)


def _guard(tensors: Sequence[Tensor]) -> TensorGuards:
    """torch's own check, in one call, that tensors keep their classes, types, sizes and strides."""
    sizes: list[Any] = [list(tensor.shape) for tensor in tensors]
    strides: list[Any] = [list(tensor.stride()) for tensor in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
