"""How ravine compiles its Numba kernels."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any], *, parallel: bool = False) -> Any:
    """Compile on first use, and keep the machine code on disk where a folder can be written."""
    # Full fastmath would hide NaNs; contraction only allows fused multiply-adds.
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
    try:
        return numba.njit(function, cache=True, parallel=parallel, **options)
    except RuntimeError:  # no writable cache folder
        return numba.njit(function, parallel=parallel, **options)
