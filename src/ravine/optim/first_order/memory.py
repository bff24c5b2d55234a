"""Which tensors the kernel may touch by address, and batches of them that stay checked."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from . import codegen, kernel
from .recipe import COUNTERS, Recipe

States = Mapping[Tensor, dict[str, Any]]

_address, _gradient = Tensor.data_ptr, operator.attrgetter("grad")
_COUNTER_TYPES = (torch.float32, torch.float64)
with torch.inference_mode(False):
    # Any other device, layout, wrapper or lazy conjugation shows in a tensor's dispatch keys.
    _PLAIN_KEYS = torch._C._dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


def is_plain(tensor: Any) -> bool:
    """Whether this is an ordinary CPU tensor of a type that the kernel knows."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and torch._C._dispatch_keys(tensor).raw_repr() == _PLAIN_KEYS
        and codegen.supports(tensor.dtype)
        and tensor.data_ptr() != 0
    )


def is_packed(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


def lines_up(tensor: Any, param: Tensor) -> bool:
    """Whether a tensor is plain, and has each element where the parameter has it."""
    if not (is_plain(tensor) and tensor.dtype == param.dtype and tensor.shape == param.shape):
        return False
    ours, theirs = tensor.stride(), param.stride()
    return ours == theirs or all(
        a == b or size == 1 for a, b, size in zip(ours, theirs, param.shape, strict=True)
    )


def is_counter(tensor: Any) -> bool:
    return is_plain(tensor) and tensor.dtype in _COUNTER_TYPES and tensor.numel() == 1


def is_ready(param: Tensor, states: States, keys: Sequence[str]) -> bool:
    """Whether the kernel can update a parameter and its state where they lie."""
    state = states.get(param, {})
    return (
        is_plain(param)
        and all(
            is_counter(state.get(key)) if key in COUNTERS else lines_up(state.get(key), param)
            for key in keys
        )
        and is_packed(param)
    )


def update_one(recipe: Recipe, operands: Sequence[Tensor]) -> None:
    """Run the kernel on one parameter's θ, g and state, which must line up."""
    size = _real_size(operands[0])
    addresses = np.array([[*map(_address, operands)]], np.int64)
    kernel.launch(recipe, _real_types(operands), addresses, np.array([size]), size)
    torch.autograd.graph.increment_version(operands[0])


class Plan:
    """A list of parameters, sorted into batches for the kernel and the rest."""

    def __init__(self, params: Sequence[Tensor], states: States, keys: Sequence[str]) -> None:
        self.params, self.keys = list(params), tuple(keys)
        self.rest: list[Tensor] = []
        by_types = defaultdict(list)
        for param in params:
            if is_ready(param, states, keys):
                state = [states[param][key] for key in keys]
                by_types[_real_types([param, param, *state])].append(param)
            else:
                self.rest.append(param)
        self.batches = [_Batch(batch, states, keys, types) for types, batch in by_types.items()]

    def holds(self, params: Sequence[Tensor], states: States, keys: Sequence[str]) -> bool:
        """Whether every tensor is still where, and as, it was when the plan was made."""
        return (
            keys == self.keys
            and len(params) == len(self.params)
            and all(map(operator.is_, params, self.params))
            and all(batch.holds(states) for batch in self.batches)
        )


class _Batch:
    """Parameters of one type. It keeps addresses, and checks them all before each use."""

    def __init__(
        self, params: list[Tensor], states: States, keys: Sequence[str], dtypes: tuple[Any, ...]
    ) -> None:
        self.params, self.dtypes = params, dtypes
        self.getters = [operator.itemgetter(key) for key in keys]
        tensors = self._tensors(states)
        self.layouts, self.addresses = _guard(tensors), [*map(_address, tensors)]
        self.gradient_layouts: TensorGuards | None = None
        columns = np.array(self.addresses, np.int64).reshape(-1, len(params))
        self.table = np.ascontiguousarray(np.insert(columns, 1, 0, axis=0).T)  # g goes second
        self.sizes = np.array([_real_size(param) for param in params])
        self.total = int(self.sizes.sum())
        # Parameters that share memory take their turns, as they do in torch.
        self.in_order = _overlap(columns[0], self.sizes * dtypes[0].itemsize)

    def holds(self, states: States) -> bool:
        try:
            tensors = self._tensors(states)
        except (KeyError, TypeError):  # some state was removed
            return False
        return self.layouts.check(*tensors) and [*map(_address, tensors)] == self.addresses

    def update(self, recipe: Recipe) -> list[Tensor]:
        """Take a step, and return the parameters whose gradients the kernel cannot read."""
        params, table, sizes, total = self.params, self.table, self.sizes, self.total
        grads, left = [*map(_gradient, params)], []
        if not (self.gradient_layouts and self.gradient_layouts.check(*grads)):
            fit = [*map(lines_up, grads, params)]
            if all(fit):
                self.gradient_layouts = _guard(grads)
            else:
                left = [param for param, fits in zip(params, fit, strict=True) if not fits]
                params, grads = ([*itertools.compress(each, fit)] for each in (params, grads))
                table, sizes = table[fit], sizes[fit]
                total = int(sizes.sum())
        table[:, 1] = [*map(_address, grads)]
        kernel.launch(recipe, self.dtypes, table, sizes, total, in_order=self.in_order)
        torch.autograd.graph.increment_version(params)  # so autograd notices stale graphs
        return left

    def _tensors(self, states: States) -> list[Tensor]:
        tensors = self.params.copy()
        if self.getters:
            own_states = [*map(states.get, self.params)]
            for getter in self.getters:
                tensors += map(getter, own_states)  # type: ignore[arg-type]
        return tensors


def _guard(tensors: Sequence[Tensor]) -> TensorGuards:
    """torch's own check, in one call, that tensors have these classes, types, sizes and strides."""
    return TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    )


def _overlap(starts: np.ndarray, lengths: np.ndarray) -> bool:
    order = np.argsort(starts)
    return bool(((starts + lengths)[order][:-1] > starts[order][1:]).any())


def _real_size(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def _real_types(tensors: Sequence[Tensor]) -> tuple[torch.dtype, ...]:
    return tuple(tensor.dtype.to_real() for tensor in tensors)
