"""The forms that `data` takes, each as a feed of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
)

from ravine import ranks

_DATASET_BATCH = 64
_END = object()


class Exhausted(Exception):
    """An iterator of batches has run out."""


class Joined:
    """Several batches that one step takes together."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches


class Feed:
    """No data: every batch is None, and every step an epoch."""

    examples: int | None = None  # in an epoch, where that is known
    resizable = False  # whether `take` heeds its size
    epochs = 0.0

    def take(self, size: int | None = None) -> Any:
        """The next batch of about `size` examples; None asks for all."""
        self.epochs += 1
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class Sampler(Feed):
    """A function that draws a fresh batch of a given size."""

    resizable = True
    _USUAL = 1024

    def __init__(self, sample: Callable[[int], Any]) -> None:
        self._sample = sample

    def take(self, size: int | None = None) -> Any:
        super().take()
        return self._sample(max(1, ranks.share(size or self._USUAL)))


class Examples(Feed):
    """Tensors with examples along the first axis, in a new order every epoch.

    All ranks hold the same tensors and agree on each batch, of which each takes its own rows.
    """

    resizable = True
    examples: int

    def __init__(self, tensors: Tensor | tuple[Tensor, ...], shuffle: bool) -> None:
        self.tensors, self._shuffle = tensors, shuffle
        parts = tensors if isinstance(tensors, tuple) else (tensors,)
        lengths = [len(part) if part.ndim else 0 for part in parts]
        if len(set(lengths)) > 1 or not lengths[0]:
            found = " and ".join(map(str, lengths))
            raise ValueError(f"data needs the same number of examples in each tensor, not {found}")
        self.examples = lengths[0]
        self._epoch = self._position = self._seed = 0
        self._order: Tensor | None = None

    def take(self, size: int | None = None) -> Any:
        if size is None or size >= self.examples:
            self._advance(self.examples - self._position)
            return _own(self.tensors)
        span = slice(self._position, min(self._position + size, self.examples))
        batch = rows(self.tensors, self._shuffled()[span] if self._shuffle else span)
        self._advance(span.stop - span.start)
        return _own(batch)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("epochs", "_epoch", "_position", "_seed")}

    def _shuffled(self) -> Tensor:
        if self._order is None:
            if not self._position:  # a resumed epoch has its seed already
                self._seed = ranks.gather(int(torch.randint(2**62, ())))[0]
            generator = torch.Generator().manual_seed(self._seed)
            self._order = torch.randperm(self.examples, generator=generator)
        return self._order

    def _advance(self, count: int) -> None:
        self._position += count
        if self._position == self.examples:
            self._epoch, self._position, self._order = self._epoch + 1, 0, None
        self.epochs = self._epoch + self._position / self.examples


class Batches(Feed):
    """An iterable of ready batches, which starts again each epoch unless it is an iterator.

    Among several ranks, it is this rank's own share of the data.
    """

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches
        self.length = _length(batches)
        self._epoch = self._position = 0
        self._iterator: Iterator[Any] | None = None
        self._opening_rng = torch.get_rng_state()

    def take(self, size: int | None = None) -> Any:
        if self._iterator is None:
            self._opening_rng = torch.get_rng_state()
            self._iterator = self._opened()
        batch = next(self._iterator, _END)
        if batch is _END and not self._position:
            raise ValueError("data holds no batches")
        if isinstance(self.batches, Iterator) and any(ranks.each(batch is _END)[0]):
            raise Exhausted
        if batch is _END:
            self.length = self._position
            self._end_epoch()
            if ranks.count() > 1:  # the others are waiting for this step
                return self.take()
            raise Restarted
        self._position += 1
        self.epochs = self._epoch + (self._position / self.length if self.length else 0)
        if self._position == self.length and not isinstance(self.batches, Iterator):
            self._end_epoch()
        return batch

    def take_all(self) -> Joined:
        self._end_epoch()
        return Joined(self.batches)

    def state_dict(self) -> dict[str, Any]:
        names = ("epochs", "length", "_epoch", "_position", "_opening_rng")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay the epoch so far, so that a shuffling loader goes on in the same order."""
        super().load_state_dict(state)
        if self._position:
            torch.set_rng_state(self._opening_rng)
            self._iterator = self._opened()
            for _ in itertools.islice(self._iterator, self._position):
                pass

    def _opened(self) -> Iterator[Any]:
        if isinstance(sampler := getattr(self.batches, "sampler", None), DistributedSampler):
            sampler.set_epoch(self._epoch)
        return iter(self.batches)

    def _end_epoch(self) -> None:
        self._epoch, self._position, self._iterator = self._epoch + 1, 0, None
        self.epochs = self._epoch


class Restarted(Exception):
    """An epoch of unknown length ended: look at the budget before asking again."""


def feed_of(data: Any, like: Tensor, batch_size: int | None = None, shuffle: bool = True) -> Feed:
    """Arrays become tensors of the model's float type, `like`."""
    if data is None:
        return Feed()
    if isinstance(data, TensorDataset):
        data = data.tensors
    if _is_array(data):
        return Examples(_tensor(data, like), shuffle)
    if isinstance(data, tuple) and data and all(map(_is_array, data)):
        return Examples(tuple(_tensor(part, like) for part in data), shuffle)
    if isinstance(data, Dataset):
        return Batches(_loader(data, batch_size or _DATASET_BATCH, shuffle))
    if isinstance(data, Iterable) and not isinstance(data, str | dict):
        return Batches(data)
    if callable(data):
        return Sampler(data)
    raise ValueError(
        "data must be a pair of tensors, an iterable of batches or a function that draws a batch, "
        f"not {type(data).__name__}"
    )


def rows(batch: Any, which: Tensor | slice) -> Any:
    """Some examples of a tensor, or of each in a tuple of tensors."""
    if not isinstance(batch, Tensor):
        return tuple(rows(part, which) for part in batch)
    if isinstance(which, Tensor):
        return batch.index_select(0, which.to(batch.device))
    return batch[which]


def count(batch: Any) -> int:
    """The examples in a batch, going by the first tensor in it; 1 where there is none."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 1
    parts = list(batch.values()) if isinstance(batch, dict) else batch
    return count(parts[0]) if isinstance(parts, tuple | list) and parts else 1


def _own(batch: Any) -> Any:
    if ranks.count() == 1:
        return batch
    own = rows(batch, slice(ranks.index(), None, ranks.count()))
    return own if count(own) else Joined([])


def _loader(data: Dataset, size: int, shuffle: bool) -> DataLoader:
    size = -(-size // ranks.count())
    if isinstance(data, IterableDataset):
        return DataLoader(data, size)
    if ranks.count() == 1:
        return DataLoader(data, size, shuffle)
    own = Subset(data, range(ranks.index(), len(data), ranks.count()))  # type: ignore[arg-type]
    return DataLoader(own, size, shuffle)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _tensor(array: Any, like: Tensor) -> Tensor:
    if isinstance(array, Tensor):
        return array
    tensor = torch.tensor(np.ascontiguousarray(array))
    return tensor.to(like.dtype) if tensor.is_floating_point() else tensor


def _length(batches: Iterable[Any]) -> int | None:
    streamed = isinstance(getattr(batches, "dataset", None), IterableDataset)
    return len(batches) if isinstance(batches, Sized) and not streamed else None
