"""A corpus as training batches and validation text."""

import zlib

import numpy as np

_PARTS = 16  # of the validation text, which are read side by side
_MOST_HELD = 16_384
_MOST_VALIDATED = 1 << 17


class Split:
    """Training text and validation text.

    Without a validation file, short passages from all along the corpus are held out, since its end
    alone may be an index or a licence. Positions skip them, so the corpus is never copied.
    """

    def __init__(self, ids: np.ndarray, validation: np.ndarray | None = None) -> None:
        self._ids = ids
        source = ids if validation is None else validation
        wanted = min(len(ids) // 20, _MOST_HELD) if validation is None else _MOST_VALIDATED
        parts = max(1, min(_PARTS, min(wanted, len(source)) // 32))
        period, length = len(source) // parts, min(wanted, len(source)) // parts
        self._first = (period - length) // 2
        starts = self._first + period * np.arange(parts)
        self.validation = source[starts + np.arange(length)[:, None]].astype(np.int64)
        self.digest = zlib.crc32(self.validation.data)
        self._parts, self._held = parts, length if validation is None else 0
        self._kept = max(1, period - self._held)
        self.tokens = len(ids) - parts * self._held

    def windows(self, starts: np.ndarray, length: int) -> np.ndarray:
        """(length, len(starts)) tokens of the training text, which joins up in a ring."""
        places = (starts + np.arange(length)[:, None]) % self.tokens
        if self._held:
            places += self._held * np.clip((places - self._first) // self._kept + 1, 0, self._parts)
        return self._ids[places]
