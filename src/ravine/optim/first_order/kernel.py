"""The multi-tensor, multi-thread kernel: one pass over the memory of many parameters."""

import numba
import numpy as np
import torch

from ravine import jit

from . import codegen

_BYTES_WORTH_THREADS = 400_000  # below this, waking the pool costs more than it saves
_ALIGNMENT = 64  # threads divide a tensor at a multiple of this, so they share no cache line


def launch(
    loop: codegen.Loop,
    addresses: np.ndarray,
    sizes: np.ndarray,
    total: int,
    *,
    in_order: bool = False,
) -> None:
    """Update `total` elements: `sizes[i]` of them at the operands in row i of `addresses`."""
    small = total * loop.width < _BYTES_WORTH_THREADS
    threads = 1 if small or in_order else torch.get_num_threads()
    _sweep(threads, loop.address, addresses, sizes, loop.numbers, total, threads)


def _share(
    loop: int, addresses: np.ndarray, sizes: np.ndarray, numbers: np.ndarray, low: int, high: int
) -> int:
    """Update elements `low` to `high` of the tensors laid end to end.

    A tensor's counters advance with it if it lies wholly inside. Returns the one whose start alone
    does, or -1: its counters must wait until the other threads have read them.
    """
    unfinished = -1
    for i in range(sizes.size):
        size = sizes[i]
        start, stop = _cut(low, size), _cut(high, size)
        if start < stop:
            whole = stop - start == size
            codegen.call(loop, addresses[i].ctypes.data, numbers.ctypes.data, start, stop, whole)
            if start == 0 and not whole:
                unfinished = i
        low, high = low - size, high - size
    return unfinished


@jit.kernel
def _cut(position: int, size: int) -> int:
    return size if position >= size else max(position, 0) // _ALIGNMENT * _ALIGNMENT


_run_share = jit.kernel(_share, uses=[codegen])


def _all_shares(
    loop: int, addresses: np.ndarray, sizes: np.ndarray, numbers: np.ndarray, total: int, parts: int
) -> None:
    unfinished = np.empty(parts, np.int64)
    for k in numba.prange(parts):
        low, high = total * np.int64(k) // parts, total * np.int64(k + 1) // parts
        unfinished[k] = _run_share(loop, addresses, sizes, numbers, low, high)
    for i in unfinished:
        if i >= 0:
            codegen.call(loop, addresses[i].ctypes.data, numbers.ctypes.data, 0, 0, True)


_sweep = jit.Threaded(_all_shares, uses=[codegen])
