"""Which tensors the kernel may touch by address."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import codegen, kernel
from .recipe import Recipe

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
    return is_plain(tensor) and is_alike(tensor, param)


def is_alike(tensor: Tensor, param: Tensor) -> bool:
    """Whether a tensor has the parameter's device and type, and each element in the same place."""
    if (tensor.device, tensor.dtype, tensor.shape) != (param.device, param.dtype, param.shape):
        return False
    ours, theirs = tensor.stride(), param.stride()
    return ours == theirs or all(
        a == b or size == 1 for a, b, size in zip(ours, theirs, param.shape, strict=True)
    )


def is_counter(tensor: Any) -> bool:
    return is_plain(tensor) and tensor.dtype in _COUNTER_TYPES and tensor.numel() == 1


def update_one(recipe: Recipe, operands: Sequence[Tensor]) -> None:
    """Run the kernel on one parameter's θ, g and state, which must line up."""
    size = real_size(operands[0])
    addresses = np.array([[each.data_ptr() for each in operands]], np.int64)
    kernel.launch(codegen.compiled(recipe, real_types(operands)), addresses, np.array([size]), size)
    torch.autograd.graph.increment_version(operands[0])


def real_size(tensor: Tensor) -> int:
    """The kernel sees a complex number as two real ones."""
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def real_types(tensors: Sequence[Tensor]) -> tuple[torch.dtype, ...]:
    return tuple(tensor.dtype.to_real() for tensor in tensors)
