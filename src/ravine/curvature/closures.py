"""The closure contract: what a closure returns, and how it is read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from ravine.ranks import Pool

Closure = Callable[[], Any]


class LeastSquares(tuple[Tensor, tuple[Tensor, ...]]):
    """A closure's `(loss, residuals)`, which remembers that loss = Σ scaleᵢ·‖residualᵢ‖²."""

    scales: tuple[float, ...]

    def __new__(cls, residuals: tuple[Tensor, ...], scales: tuple[float, ...]) -> Self:
        first, *rest = (s * r.square().sum() for r, s in zip(residuals, scales, strict=True))
        self = super().__new__(cls, (sum(rest, first), residuals))
        self.scales = scales
        return self


def least_squares(*residuals: Tensor, weights: Sequence[float] | None = None) -> LeastSquares:
    """What a closure returns for the loss Σ weightᵢ·mean(residualᵢ²).

    >>> optimizer.step(lambda: least_squares(interior(), boundary(), weights=[1, 10]))
    """
    if not residuals or not all(isinstance(block, Tensor) for block in residuals):
        raise ValueError("least_squares takes one or more residual tensors, each as an argument")
    weights = [1.0] * len(residuals) if weights is None else [float(each) for each in weights]
    if len(weights) != len(residuals):
        raise ValueError(f"got {len(weights)} weights for {len(residuals)} residual tensors")
    if not all(weight >= 0 for weight in weights):
        raise ValueError(f"weights must not be negative, got {weights}")
    scales = (w / max(block.numel(), 1) for w, block in zip(weights, residuals, strict=True))
    return LeastSquares(residuals, tuple(scales))


@dataclass(eq=False)
class Evaluation:
    """One batch's forward pass, with its graph."""

    loss: Tensor
    outputs: tuple[Tensor, ...] = ()
    hidden: tuple[Tensor, ...] = ()
    scales: tuple[float, ...] | None = None  # of the outputs, where the loss is `least_squares`
    share: float | None = None  # its weight in a mean over batches; None where batches add up

    @classmethod
    def read(cls, result: Any) -> Self:
        """From `loss`, `(loss, outputs)` or `(loss, outputs, hidden_states)`."""
        parts = result if isinstance(result, tuple | list) else (result,)
        if not 1 <= len(parts) <= 3 or not isinstance(parts[0], Tensor):
            raise ValueError(
                "a closure returns loss, (loss, outputs) or (loss, outputs, hidden_states), "
                f"with the loss as a tensor; got {type(result).__name__}"
            )
        loss, (outputs, hidden) = parts[0], (*parts, None, None)[1:3]
        if loss.numel() != 1:
            raise ValueError(f"the loss must be one number, got shape {tuple(loss.shape)}")
        scales = result.scales if isinstance(result, LeastSquares) else None
        return cls(loss.squeeze() if loss.ndim else loss, tensors(outputs), tensors(hidden), scales)


Parts = TypeVar("Parts", list[Tensor], dict[Any, Tensor])


def average(
    evaluations: Iterable[Evaluation],
    measure: Callable[[Evaluation], Parts],
    pool: Pool | None = None,
) -> Parts:
    """`measure` of the joined batches, for any tensors that are linear in the loss.

    Every sum over data is taken here: losses, gradients, products and preconditioner factors.
    A `pool` joins the batches of all ranks.
    """
    totals: dict[Any, Tensor] = {}
    shares, parts = 0.0, None
    for evaluation in evaluations:
        share = 1.0 if evaluation.share is None else evaluation.share
        if share:  # a batch whose targets are all ignored has a loss of NaN, and no say
            parts = measure(evaluation)
            for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
                totals[key] = totals[key].add_(part, alpha=share) if key in totals else share * part
            shares += evaluation.share or 0.0
        del evaluation  # free this batch's graph before the next is built
    keyed = isinstance(parts, dict)
    if pool is not None:
        totals, shares, keyed = pool.total(totals, shares, keyed)
    if not (totals or keyed):
        raise ValueError("the Objective has no batch with a target that counts")
    means = [total.div_(shares or 1.0) for total in totals.values()]
    return totals if keyed else means  # type: ignore[return-value]


def tensors(nested: Any) -> tuple[Tensor, ...]:
    """The floating-point tensors in any nest of tuples, lists and dictionaries."""
    if isinstance(nested, Tensor):
        return (nested,) if torch.is_floating_point(nested) else ()
    if isinstance(nested, Mapping):
        nested = list(nested.values())
    if isinstance(nested, tuple | list):
        return tuple(tensor for part in nested for tensor in tensors(part))
    return ()
