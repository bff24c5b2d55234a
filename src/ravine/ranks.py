"""Sums over the processes of torch.distributed. In a single process, nothing is sent."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_alone = ContextVar("alone", default=False)


def count() -> int:
    joined = dist.is_available() and dist.is_initialized() and not _alone.get()
    return dist.get_world_size() if joined else 1


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


@contextmanager
def alone() -> Iterator[None]:
    """Within this, the process acts as if it were the only one: for work that one rank does."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def join() -> None:
    """Join the processes that `torchrun` started, unless the program has done so."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ:  # noqa: SIM102
        if not (_alone.get() or dist.is_initialized()):
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def share(size: int) -> int:
    """This rank's part of `size` things."""
    return len(range(index(), size, count()))


def total(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor summed over the ranks, with one message for each type."""
    results = list(tensors)
    for dtype in dict.fromkeys(t.dtype for t in tensors) if count() > 1 else ():
        places = [i for i, tensor in enumerate(tensors) if tensor.dtype == dtype]
        flat = _sendable(torch.cat([tensors[i].detach().reshape(-1) for i in places]))
        with _reaching():
            dist.all_reduce(flat)
        for i, part in zip(places, flat.split([tensors[i].numel() for i in places]), strict=True):
            results[i] = part.view(tensors[i].shape).to(tensors[i].device)
    return results


def each(*numbers: float) -> list[list[float]]:
    """For each number, every rank's value of it."""
    if count() == 1:
        return [[number] for number in numbers]
    table = torch.zeros(len(numbers), count(), dtype=torch.float64)
    table[:, index()] = torch.tensor(numbers, dtype=torch.float64)
    return total([table])[0].tolist()


def gather(value: Any) -> list[Any]:
    """Every rank's value, which may be any small object."""
    values = [value] * count()
    if count() > 1:
        with _reaching():
            dist.all_gather_object(values, value)
    return values


def copy_from_first(tensors: Sequence[Tensor]) -> None:
    """Give each tensor the values that it has on rank 0."""
    for tensor in tensors if count() > 1 else ():
        values = _sendable(tensor.detach().contiguous())
        with _reaching():
            dist.broadcast(values, 0)
        tensor.data.copy_(values)


class Pool:
    """Adds up named tensors, of which a rank may lack some or, with no data, all.

    Where the parts are known to be a list of tensors `like` these, no rank need ask.
    """

    def __init__(self, device: torch.device | None = None, like: Sequence[Tensor] = ()) -> None:
        self._device, self._like = device, like
        self._all_have_data = False

    def total(
        self, parts: dict[Any, Tensor], weight: float, keyed: bool
    ) -> tuple[dict[Any, Tensor], float, bool]:
        """The sums of `parts` and of `weight`, and whether any rank's parts were `keyed`.

        Ranks first compare what they hold, unless the parts are a plain list and all have data.
        """
        if self._like:
            parts = parts or dict(enumerate(map(torch.zeros_like, self._like)))
        elif keyed or not self._all_have_data:
            held = gather((keyed, {key: (t.shape, t.dtype) for key, t in parts.items()}))
            keyed = any(flag for flag, _ in held)
            self._all_have_data |= all(layout for _, layout in held)
            everything = {key: kind for _, layout in held for key, kind in layout.items()}
            parts = {
                key: parts[key] if key in parts else torch.zeros(s, dtype=t, device=self._device)
                for key, (s, t) in everything.items()
            }
        like = next(iter(parts.values()), torch.zeros(()))
        wide = torch.promote_types(like.dtype, torch.float32)
        *sums, weights = total([*parts.values(), like.new_tensor(weight, dtype=wide)])
        return dict(zip(parts, sums, strict=True)), float(weights), keyed


def _sendable(tensor: Tensor) -> Tensor:
    return tensor.cuda() if tensor.is_cpu and dist.get_backend() == "nccl" else tensor


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise ConnectionError(f"rank {index()} has lost another rank: {cause}") from error
