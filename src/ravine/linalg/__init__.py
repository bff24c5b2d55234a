"""Matrix products at the processor's full rate."""

from ravine.linalg.product import empty, is_plain, matmul

__all__ = ["empty", "is_plain", "matmul"]
