"""Tensors that kernels reach by address, and large buffers that are used again.

The system hands out fresh memory a page at a time, at its first write. For a recurrent layer that
takes as long as the arithmetic, so the latest buffers are kept for the next call, up to a limit.
"""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

# The kernels' float types.
ZEROS: dict[torch.dtype, np.floating] = {torch.float32: np.float32(0), torch.float64: np.float64(0)}

_SMALL = 1 << 17  # bytes; the allocator reuses smaller blocks by itself
_MOST_KEPT = 1 << 28
_ALIGNMENT = 64

_kept: deque[np.ndarray] = deque(maxlen=64)


def is_plain(tensor: Tensor) -> bool:
    """Whether kernels may reach the tensor's values by address."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return ordinary and tensor.is_cpu and tensor.dtype in ZEROS


def empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """`like.new_empty(shape)`, in memory that has been written before where there is some."""
    size = math.prod(shape) * like.element_size()
    if size < _SMALL or not is_plain(like):
        return like.new_empty(shape)
    block = _take(size + _ALIGNMENT)
    array = np.ndarray(shape, ZEROS[like.dtype].dtype, block, -block.ctypes.data % _ALIGNMENT)
    weakref.finalize(array, _keep, block).atexit = False
    return torch.from_numpy(array)


def _take(size: int) -> np.ndarray:
    # Only single deque operations, which are atomic: a block may come back at any moment.
    for _ in range(len(_kept)):
        try:
            block = _kept.pop()
        except IndexError:
            break
        if size <= len(block) <= 2 * size:
            return block
        _kept.appendleft(block)
    return np.empty(size, np.uint8)


def _keep(block: np.ndarray) -> None:
    if len(block) + sum(map(len, _kept.copy())) > _MOST_KEPT:
        _kept.clear()
    if len(block) <= _MOST_KEPT:
        _kept.append(block)
