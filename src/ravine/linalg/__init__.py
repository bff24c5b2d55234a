"""Matrix products at the processor's full rate."""

from ravine.linalg.memory import empty, is_plain
from ravine.linalg.pairs import medium_precision
from ravine.linalg.product import matmul

__all__ = ["empty", "is_plain", "matmul", "medium_precision"]
