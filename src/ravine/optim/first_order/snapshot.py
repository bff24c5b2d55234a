"""Tell in nanoseconds a tensor that nothing about it has changed but its values.

Asking torch for each tensor's type, layout and address takes longer than updating a small one. All
of that lies in three records in memory: the Python object, torch's `TensorImpl` and its storage.
If their bytes are as they were, so are the answers. The bytes are only compared, and any
difference sends the caller to ask torch.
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

_INLINE_AXES = 5  # with more, the sizes and strides lie outside the record
_HEADER = 2  # words; a class pointer and the reference counts
_OWNER = 3  # words; the values' address, and what frees them, which changes on a lazy clone


class Snapshot:
    """The present state of a list of dense tensors. It does not keep them alive."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.places, self.words = _places(), np.empty((0, 0), np.int64)
        if self.places and all(each.ndim <= _INLINE_AXES for each in tensors):
            self.words = np.zeros((len(tensors), self.places[-2] + 1 + _OWNER), np.int64)
            _compare(id(tensors), self.words, True, *self.places)

    def matches(self, tensors: list[Tensor]) -> bool:
        comparable = len(tensors) == len(self.words) > 0
        return comparable and _compare(id(tensors), self.words, False, *self.places)


@intrinsic
def _word(_: Any, record: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        record, index = arguments
        return builder.load(
            builder.gep(builder.inttoptr(record, record.type.as_pointer()), [index])
        )

    return types.int64(types.int64, types.int64), generate


@jit.kernel
def _compare(
    tensors: int,
    words: np.ndarray,
    recording: bool,
    items_at: int,
    class_at: int,
    impl_at: int,
    storage_at: int,
    last: int,
    values_at: int,
) -> bool:
    """Whether each tensor's row holds its records. No pointer is followed until it has matched."""
    for i in range(len(words)):
        row, tensor = words[i], _word(_word(tensors, items_at), i)
        if not (
            _agrees(row, 0, tensor, class_at, 1, recording)
            and _agrees(row, 1, tensor, impl_at, 1, recording)
            and _agrees(row, _HEADER, row[1], _HEADER, last + 1 - _HEADER, recording)
            and _agrees(row, last + 1, row[storage_at], values_at, _OWNER, recording)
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


@functools.cache
def _places() -> tuple[int, ...]:
    """Which word of each record leads to the next, found by looking for known values.

    Empty unless the dispatch keys, which end a `TensorImpl`, come after its sizes and strides.
    """
    with torch.inference_mode(False):
        probe = torch.empty(4001, device="cpu").as_strided((11, 13), (17, 19), 23)
    storage, impl = probe.untyped_storage(), probe._cdata
    places = (
        object.__basicsize__ // 8 + 1,  # a list's items follow its length
        _find(id(probe), id(Tensor)),
        _find(id(probe), impl),
        _find(impl, storage._cdata),
        _find(impl, torch._C._dispatch_keys(probe).raw_repr()),
        _find(storage._cdata, storage.data_ptr()),
    )
    layout = [places[3], *(_find(impl, number) for number in (11, 13, 17, 19, 23))]
    return places if min(places) > 0 and _HEADER <= min(layout) <= max(layout) < places[4] else ()


def _find(record: int, value: int) -> int:
    words = (ctypes.c_uint64.from_address(record + 8 * k).value for k in range(32))
    return next((k for k, word in enumerate(words) if word == value), -1)
