"""A counting baseline: interpolated, modified Kneser-Ney n-grams (Chen and Goodman 1999)."""

from collections.abc import Sequence

import numpy as np


class _Order:
    """The n-grams of one length. Each has the key (its context's number) · tokens + its token."""

    def __init__(self, keys: np.ndarray, counts: np.ndarray, contexts: int, tokens: int) -> None:
        self.keys, context = keys, keys // tokens
        kept = counts - _discounts(counts)[np.minimum(counts, 3)]
        self.own = kept / np.maximum(np.bincount(context, counts, contexts), 1)[context]
        self.passed_on = 1 - np.bincount(context, self.own, contexts)  # to the shorter context
        self.running = np.append(0, self.own.cumsum())

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's number, or -1."""
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return np.where(self.keys[places] == keys, places, -1)


class KneserNey:
    """p(w | context) = its discounted share + what the discounts free · p(w | shorter context)."""

    def __init__(self, ids: np.ndarray, tokens: int, order: int = 5) -> None:
        self.tokens, ids = tokens, ids.astype(np.int64)
        keys, numbers = [], [np.zeros(len(ids) + 1, np.int64)]
        for n in range(order):  # numbers[n][i] is that of the n-gram which starts at i
            unique, inverse = np.unique(numbers[n][:-1] * tokens + ids[n:], return_inverse=True)
            keys.append(unique)
            numbers.append(inverse)
        counts = [np.bincount(numbers[-1])]
        for n in range(order - 1, 0, -1):  # shorter n-grams count the tokens that they follow
            suffixes = np.zeros(len(keys[n]), np.int64)
            suffixes[numbers[n + 1]] = numbers[n][1:]
            counts.insert(0, np.bincount(suffixes, minlength=len(keys[n - 1])))
        contexts = [1, *map(len, keys)]
        self._orders = [_Order(*each, tokens) for each in zip(keys, counts, contexts, strict=False)]

    def costs(self, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For sequences of token ids, the nats of each token but the first."""
        ids = np.concatenate(sequences).astype(np.int64)
        starts = np.cumsum([0, *map(len, sequences[:-1])])
        chance, context = np.full(len(ids), 1 / self.tokens), np.zeros(len(ids), np.int64)
        for order in self._orders:
            number = order.find(context * self.tokens + ids)
            own = np.where(number < 0, 0, order.own[number])
            chance = np.where(context < 0, chance, own + order.passed_on[context] * chance)
            context = np.roll(number, 1)
            context[starts] = -1
        return [each[1:] for each in np.split(-np.log(chance), starts[1:])]

    def write(self, first: int, streams: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """(streams, length) tokens that follow the token `first`."""
        contexts = np.full((len(self._orders), streams), -1)
        contexts[0], drawn, rows = 0, np.full(streams, first), []
        for _ in range(length):
            keys = contexts[:-1] * self.tokens + drawn
            contexts[1:] = [order.find(k) for order, k in zip(self._orders, keys, strict=False)]
            drawn = rng.integers(self.tokens, size=streams)
            for order, context in zip(self._orders, contexts, strict=True):
                share = rng.random(streams)
                before = order.running[np.searchsorted(order.keys, context * self.tokens)]
                place = np.searchsorted(order.running, before + share, "right") - 1
                own = order.keys[np.minimum(place, len(order.keys) - 1)] % self.tokens
                drawn = np.where(
                    (context >= 0) & (share < 1 - order.passed_on[context]), own, drawn
                )
            rows.append(drawn)
        return np.stack(rows, 1)


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For n-grams seen 0, 1, 2 and more times."""
    n = np.maximum(np.bincount(np.minimum(counts, 5), minlength=6), 1)
    k = np.arange(1, 4)
    estimates = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]
    return np.append(0, np.clip(estimates, 0.1, k))
