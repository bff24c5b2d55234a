"""`torch.optim.Optimizer` without its fixed costs."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)


def _without_dynamo(method: Callable[..., Any]) -> Any:
    """torch hides these methods from its compiler, and spends a second importing it to do so."""
    bare = inspect.unwrap(method)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (method if "torch._dynamo" in sys.modules else bare)(*args, **kwargs)

    return call


def lean_step(step: Callable[..., Any]) -> Any:
    """Decorate `step` so that it pays for hooks and a profiler label only while they are in use."""
    observed = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def call(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        # A subclass's own `step` has run the hooks already.
        if watched and type(self).step is call:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    call.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it again
    return call


class LeanOptimizer(Optimizer):
    """An optimizer that leaves `torch._dynamo` unimported unless the program uses it."""

    add_param_group = _without_dynamo(Optimizer.add_param_group)
    state_dict = _without_dynamo(Optimizer.state_dict)
    load_state_dict = _without_dynamo(Optimizer.load_state_dict)
    _zero_grad = _without_dynamo(Optimizer.zero_grad)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients or, with `set_to_none=False`, fill them with zeros."""
        if not set_to_none:
            self._zero_grad(set_to_none=False)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None
