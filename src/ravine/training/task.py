"""A model's loss on a batch, in the form that each kind of optimizer asks for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ravine import ranks
from ravine.curvature import Objective
from ravine.curvature.closures import Closure, Evaluation
from ravine.training.batches import Batches, Examples, Feed, Joined, count, rows

_VALIDATION_BATCH = 1024


class Task:
    """`forward(batch)`, or its shorthand `loss_fn(model(x), y)`."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        loss_fn: Callable[..., Any] | None,
        forward: Callable[[Any], Any] | None,
    ) -> None:
        if (loss_fn is None) == (forward is None):
            raise ValueError("give either loss_fn, with data as (x, y), or forward")
        if loss_fn is not None and not callable(model):
            raise ValueError("loss_fn needs a model to call; for bare parameters use forward")
        self.model, self.device, self.loss_fn, self._forward = model, device, loss_fn, forward

    def forward(self, batch: Any) -> Any:
        """What a closure returns."""
        if self.loss_fn is None:
            return self._forward(self._placed(batch))  # type: ignore[misc]
        x, y = self._pair(batch)
        outputs = self.model(x)
        loss = self.loss_fn(outputs, y)
        return loss if isinstance(loss, tuple) else (loss, outputs)

    def loss(self, batch: Any) -> Tensor:
        result = self.forward(batch)
        loss = result[0] if isinstance(result, tuple | list) and result else result
        # Reading it in full is slower, and names what is wrong.
        return loss if isinstance(loss, Tensor) and not loss.ndim else Evaluation.read(result).loss

    def closure(self, batch: Any) -> Closure | Objective:
        """What a second-order `step` takes."""
        if self.loss_fn is None and not isinstance(batch, Joined) and ranks.count() == 1:
            return partial(self.forward, self._placed(batch))
        return self.objective(batch)

    def objective(self, batch: Any) -> Objective:
        """The loss of a batch, or of `Joined` ones, together with those of the other ranks."""
        batches = batch.batches if isinstance(batch, Joined) else [batch]
        if self.loss_fn is None:
            return _Forwards(self.forward, batches)
        if isinstance(batches, list):
            return Objective(self.model, self.loss_fn, [self._pair(each) for each in batches])
        return Objective(self.model, self.loss_fn, _Mapped(self._pair, batches))

    def mean_loss(self, feed: Feed) -> float:
        """The loss over all of a feed's data."""
        if isinstance(feed, Examples):
            starts = range(0, feed.examples, _VALIDATION_BATCH)[ranks.index() :: ranks.count()]
            batch = Joined([rows(feed.tensors, slice(i, i + _VALIDATION_BATCH)) for i in starts])
        else:
            batch = Joined(feed.batches) if isinstance(feed, Batches) else feed.take()
        # `forward` keeps its gradients: a physics-informed loss differentiates the model.
        with torch.set_grad_enabled(self.loss_fn is None):
            return float(self.objective(batch)())

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, after which each layer returns to the mode it had."""
        layers = list(self.model.modules()) if isinstance(self.model, nn.Module) else []
        modes = [layer.training for layer in layers]
        try:
            if layers:
                self.model.eval()
            yield
        finally:
            for layer, mode in zip(layers, modes, strict=True):
                layer.training = mode

    def _pair(self, batch: Any) -> Any:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError(
                "with loss_fn, data is a tuple (x, y) or yields such pairs; "
                "for anything else use forward"
            )
        return self._placed(batch)

    def _placed(self, batch: Any) -> Any:
        if self.device.type == "cpu":
            return batch
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), batch)


class _Forwards(Objective):
    """Batches of any form, which count by their examples."""

    def __init__(self, forward: Callable[[Any], Any], batches: Iterable[Any]) -> None:
        self.model, self.batches = forward, batches

    def evaluate(self, batch: Any) -> Evaluation:
        return replace(Evaluation.read(self.model(batch)), share=count(batch))


class _Mapped:
    """`map` that can be iterated again."""

    def __init__(self, function: Callable[[Any], Any], items: Iterable[Any]) -> None:
        self.function, self.items = function, items

    def __iter__(self) -> Iterator[Any]:
        return map(self.function, self.items)
