"""One step of each kind of optimizer: draw a batch, then call it as it expects."""

import inspect
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ravine import ranks
from ravine.curvature.closures import Evaluation, average
from ravine.optim.second_order.base import SecondOrder
from ravine.training.batches import Batches, Feed, Joined
from ravine.training.task import Task

BatchSize = int | Literal["full"] | None

_MINI_BATCH = 64


class Stepper:
    """Backward, clip, step: any optimizer that reads gradients."""

    whole_data = False  # whether the optimizer does best on all the data at every step
    batch: Any = None  # the latest

    def __init__(
        self,
        optimizer: Optimizer,
        task: Task,
        feed: Feed,
        batch_size: BatchSize,
        clip: float | None,
    ) -> None:
        self.optimizer, self.task, self.feed, self.clip = optimizer, task, feed, clip
        self.params = [p for group in optimizer.param_groups for p in group["params"]]
        self.batch_size = batch_size
        # torch's LBFGS and its kind evaluate the loss themselves.
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self.whole_data = self._needs_closure

    def step(self, progress: float) -> Tensor:
        """Returns the loss before the step. `progress` is the share of the budget spent."""
        self.batch = self.draw()
        if self._needs_closure:
            return self.optimizer.step(self._backward)  # type: ignore[arg-type, return-value]
        loss = self._backward()
        self.optimizer.step()
        return loss

    def draw(self) -> Any:
        if self.batch_size == "full" or (self.batch_size is None and self.whole_data):
            return self.feed.take(None)
        return self.feed.take(self.batch_size or _MINI_BATCH)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _backward(self) -> Tensor:
        self.optimizer.zero_grad()
        if ranks.count() > 1 and not is_wrapped(self.task.model):
            loss = self._backward_together()
        elif isinstance(self.batch, Joined):
            raise ValueError(
                "a batch has fewer examples than ranks, which DDP and FSDP cannot take"
            )
        else:
            loss = self.task.loss(self.batch)
            loss.backward()
            loss = ranks.total([loss])[0] / ranks.count() if ranks.count() > 1 else loss
        if self.clip is not None:
            _clip(self.params, self.clip)
        return loss.detach()

    def _backward_together(self) -> Tensor:
        """The gradient of all the ranks' batches joined, however uneven they are."""
        objective = self.task.objective(self.batch)
        params = [param for param in self.params if param.requires_grad]

        def measure(evaluation: Evaluation) -> list[Tensor]:
            grads = torch.autograd.grad(evaluation.loss, params, materialize_grads=True)
            return [
                evaluation.loss.detach().to(params[0].dtype),
                *(grad.to_dense() for grad in grads),
            ]

        pool = ranks.Pool(self.task.device, like=[params[0].new_zeros(()), *params])
        loss, *grads = average(map(objective.evaluate, objective.batches), measure, pool)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return loss


class ClosureStepper(Stepper):
    """ravine's second-order optimizers, which take the forward pass."""

    optimizer: SecondOrder

    def __init__(self, optimizer: SecondOrder, *arguments: Any) -> None:
        super().__init__(optimizer, *arguments)
        if self.clip is not None:
            raise ValueError(f"{type(optimizer).__name__} controls its own step: leave out clip")
        self.whole_data = type(optimizer).__name__ != "DiagonalNewton"

    def step(self, progress: float) -> Tensor:
        self.batch = self.draw()
        return self.optimizer.step(self.task.closure(self.batch))  # type: ignore[arg-type, return-value]

    def draw(self) -> Any:
        feed = self.feed
        if self.whole_data and self.task.loss_fn and isinstance(feed, Batches) and feed.length:
            return feed.take_all()
        return super().draw()


def is_wrapped(model: Any) -> bool:
    """Whether DDP or FSDP averages the model's gradients already."""
    sharded = any(kind.__name__ == "FSDPModule" for kind in type(model).__mro__)
    return sharded or isinstance(getattr(model, "_orig_mod", model), DistributedDataParallel)


def _clip(params: list[Tensor], limit: float) -> None:
    """`clip_grad_norm_`, for sparse gradients too."""
    for param in params:
        if param.grad is not None and param.grad.is_sparse:
            param.grad = param.grad.coalesce()
    grads = [p.grad for p in params if p.grad is not None]
    grads = [grad._values() if grad.is_sparse else grad for grad in grads]
    norm = torch.nn.utils.get_total_norm(grads, foreach=True)
    if not norm.is_cpu or norm > limit:  # asking another device would make us wait for it
        torch._foreach_mul_(grads, (limit / (norm + 1e-6)).clamp_(max=1))
