"""Tell in nanoseconds a tensor that nothing about it has changed but its values.

Asking torch for each tensor's type, layout and address takes longer than updating a small one. All
of that lies in three records in memory: the Python object, torch's `TensorImpl` and its storage.
They are only read. Any difference, or a torch that lays them out otherwise, sends the caller to
ask torch.
"""

import ctypes
import functools
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from ravine import jit

_AXES = 5  # with more, the sizes and strides lie outside the record
_HEADER = 2  # words of a `TensorImpl` that hold its class and its reference counts
_OWNER = 3  # words of a storage: the values' address, and what frees them (a lazy clone changes it)
_ITEMS = object.__basicsize__ // 8 + 1  # a list's items follow its length
_TYPE_BITS = 0xFFFF


class Snapshot:
    """The present state of a list of dense tensors. It does not keep them alive."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.places, self.words = _places(), np.empty((0, 0), np.int64)
        if self.places and all(each.ndim <= _AXES for each in tensors):
            self.words = np.zeros((len(tensors), self.places[4] + 1 + _OWNER), np.int64)
            _compare(id(tensors), self.words, True, *self.places)

    def matches(self, tensors: list[Tensor]) -> bool:
        comparable = len(tensors) == len(self.words) > 0
        return comparable and _compare(id(tensors), self.words, False, *self.places)

    def locate(self, others: list[Any], addresses: np.ndarray, itemsize: int) -> bool:
        """Fill in where `others` start. False unless each is laid out as the one in its place."""
        return len(others) == len(addresses) <= len(self.words) and _locate(
            id(others), self.words, addresses, itemsize, id(Tensor), *self.places
        )


@intrinsic
def _word(_: Any, record: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        record, index = arguments
        words = builder.inttoptr(record, record.type.as_pointer())
        return builder.load(builder.gep(words, [index]))

    return types.int64(types.int64, types.int64), generate


@jit.kernel
def _compare(tensors: int, words: np.ndarray, recording: bool, *places: int) -> bool:
    """Whether each tensor's row holds its records. No pointer is followed until it has matched."""
    class_at, impl_at, storage_at, _, keys_at, values_at = places
    for i in range(len(words)):
        row, tensor = words[i], _word(_word(tensors, _ITEMS), i)
        if not (
            _agrees(row, 0, tensor, class_at, 1, recording)
            and _agrees(row, 1, tensor, impl_at, 1, recording)
            and _agrees(row, _HEADER, row[1], _HEADER, keys_at + 1 - _HEADER, recording)
            and _agrees(row, keys_at + 1, row[storage_at], values_at, _OWNER, recording)
        ):
            return False
    return True


@jit.kernel
def _agrees(row: np.ndarray, at: int, record: int, start: int, count: int, recording: bool) -> bool:
    difference = 0
    for k in range(count):
        if recording:
            row[at + k] = _word(record, start + k)
        difference |= row[at + k] ^ _word(record, start + k)
    return difference == 0


@jit.kernel
def _locate(
    tensors: int, words: np.ndarray, addresses: np.ndarray, itemsize: int, kind: int, *places: int
) -> bool:
    class_at, impl_at, storage_at, sizes_at, keys_at, values_at = places
    for i in range(len(addresses)):
        row, tensor = words[i], _word(_word(tensors, _ITEMS), i)
        if _word(tensor, class_at) != kind:
            return False
        impl, axes = _word(tensor, impl_at), row[sizes_at - 1]
        if not (
            _word(impl, keys_at) == row[keys_at]
            and (_word(impl, keys_at - 1) ^ row[keys_at - 1]) & _TYPE_BITS == 0
            and _agrees(row, sizes_at - 1, impl, sizes_at - 1, 1 + axes, False)
            and _agrees(row, sizes_at + _AXES, impl, sizes_at + _AXES, axes, False)
            and _word(impl, storage_at) != 0
        ):
            return False
        start = _word(_word(impl, storage_at), values_at)
        if start == 0:  # freed
            return False
        addresses[i] = start + itemsize * _word(impl, sizes_at + 2 * _AXES)
    return True


@functools.cache
def _places() -> tuple[int, ...]:
    """Where to read, in words, found by looking for a probe's known values; or else empty.

    In an object: its class and its `TensorImpl`. In that: the storage, the sizes, and the dispatch
    keys, which end it. In a storage: the address of the values.
    """
    with torch.inference_mode(False):
        block = torch.empty(500, dtype=torch.float64, device="cpu")
        probe = block.as_strided((11, 13), (17, 19), 23)
    storage, impl = probe.untyped_storage(), probe._cdata
    keys = torch._C._dispatch_keys(probe).raw_repr()
    places = (
        *(_find(id(probe), value) for value in (id(Tensor), impl)),
        *(_find(impl, value) for value in (storage._cdata, 11, keys)),
        _find(storage._cdata, storage.data_ptr()),
    )
    if min(places) < 1 or not _HEADER <= places[2] < places[3] == places[4] - 2 * _AXES - 3:
        return ()
    # The number of axes, the sizes, the strides, the offset, the count, and float64's number.
    expected = {-1: 2, 1: 13, _AXES: 17, _AXES + 1: 19, 10: 23, 11: 11 * 13, 12: 7}
    found = {k: _read(impl, places[3] + k) & _TYPE_BITS for k in expected}
    return places if found == expected else ()


def _find(record: int, value: int) -> int:
    return next((k for k in range(32) if _read(record, k) == value), -1)


def _read(record: int, index: int) -> int:
    return ctypes.c_uint64.from_address(record + 8 * index).value
