"""Many batches as one loss."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from ravine import ranks
from ravine.curvature import graph
from ravine.curvature.closures import Evaluation, average


class Objective:
    """The loss over all of `batches` joined, computed with memory for one of them.

    Each batch is `(x, y)`, and its loss is `loss_fn(model(x), y)`. `model` is any callable.
    Batches count in proportion to the denominator of torch's own losses, so `ignore_index`,
    class weights and `reduction="sum"` come out right, inside a function of yours too. Any other
    loss is taken as a mean over examples, unless `weight(x, y)` gives each batch's share.

    Under torch.distributed each rank gives its own batches, and those of all ranks are joined.

    >>> optimizer.step(Objective(model, nn.CrossEntropyLoss(), loader))
    """

    def __init__(
        self,
        model: Callable[[Any], Any],
        loss_fn: Callable[[Any, Any], Tensor],
        batches: Iterable[Any],
        weight: Callable[[Any, Any], float | Tensor] | None = None,
    ) -> None:
        if isinstance(model, DistributedDataParallel):  # whose hooks wait for a `backward`
            model = model.module
        self.model, self.loss_fn, self.weight = model, loss_fn, weight
        # A step passes over the batches many times, which an iterator would not survive.
        self.batches = list(batches) if isinstance(batches, Iterator) else batches

    def __call__(self) -> Tensor:
        """The loss, with no graph."""
        pool = ranks.Pool() if ranks.count() > 1 else None
        return average(map(self.evaluate, self.batches), lambda each: [each.loss.detach()], pool)[0]

    def evaluate(self, batch: Any) -> Evaluation:
        """One batch's forward pass, and its share of the whole."""
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise ValueError(
                "each batch of an Objective is a pair (x, y); for a single batch pass [(x, y)]"
            )
        x, y = batch
        outputs = self.model(x)
        with _LossCalls() as seen:
            loss = self.loss_fn(outputs, y)
        result = Evaluation.read(loss if isinstance(loss, tuple) else (loss, outputs))
        if len(result.outputs) > 1 and result.scales is None:  # such as a recurrent net's state
            result.outputs = graph.reached(result.loss, result.outputs)
        if self.weight is not None:
            result.share = float(self.weight(x, y))
            if not result.share >= 0:
                raise ValueError(f"a batch's weight must not be negative, got {result.share}")
        else:
            result.share = seen.denominator(loss, _examples(y, x, *result.outputs))
        return result


def _examples(*candidates: Any) -> int:
    return next((len(c) for c in candidates if isinstance(c, Tensor) and c.ndim), 1)


class _LossCalls(TorchFunctionMode):
    """Notes the calls to torch's own losses, which all take a `reduction`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, dict[str, Any], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if kwargs and kwargs.get("reduction", "none") != "none":
            self.calls.append((func, args, kwargs, result))
        return result

    def denominator(self, loss: Tensor, examples: int) -> float | None:
        """What the loss was divided by, or None for a sum."""
        if len(self.calls) != 1:
            return examples
        func, args, options, result = self.calls[0]
        if options["reduction"] == "sum":
            return None if result is loss else examples
        if func in (functional.cross_entropy, functional.nll_loss):
            return _counted_targets(args[0], args[1], options)
        if func is functional.ctc_loss:
            return examples
        if options["reduction"] == "batchmean" or func in _MEANS_OVER_ROWS:
            return len(args[0]) if args[0].ndim > 1 else 1
        if func is functional.mse_loss and options.get("weight") is not None:
            return float(options["weight"].sum())
        return args[0].numel()


_MEANS_OVER_ROWS = (
    functional.cosine_embedding_loss,
    functional.multi_margin_loss,
    functional.multilabel_margin_loss,
    functional.multilabel_soft_margin_loss,
    functional.triplet_margin_loss,
)


def _counted_targets(scores: Tensor, targets: Tensor, options: dict[str, Any]) -> float:
    if torch.is_floating_point(targets):  # class probabilities
        return scores.numel() / scores.shape[min(1, scores.ndim - 1)]
    counted = targets[targets != options["ignore_index"]].long()
    weight = options.get("weight")
    return len(counted) if weight is None else float(weight[counted].sum())
