"""A switch for the products of `pairs`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ravine import simd


@contextmanager
def medium_precision() -> Iterator[None]:
    """Allow bfloat16 factors in float32 products for a while, on processors where that is faster."""
    setting: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = setting.fp32_precision
    try:
        setting.fp32_precision = "bf16" if simd.FAST_BFLOAT16 else before
        yield
    finally:
        setting.fp32_precision = before
