"""What every first-order optimizer shares: the state, and the route that each parameter takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..lean import LeanOptimizer, lean_step
from . import devices, memory
from .plan import Plan
from .recipe import COUNTERS, Group, Recipe


class FirstOrder(LeanOptimizer):
    """An optimizer that turns each group's options into a `Recipe`, and runs it.

    Parameters that line up with their gradients and state go in batches: through the kernel on the
    CPU, and through one of `devices`' engines elsewhere. The others go one by one: odd layouts by
    way of a packed copy, sparse gradients by way of the touched rows, and tensor subclasses
    through tensor operations.
    """

    @lean_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, and return the closure's loss if given one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():
            torch.compiler.disable(self._update_groups)()
        else:
            self._update_groups()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's: counters are saved on the CPU unless `fused` or `capturable` is set."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if not (group.get("fused") or group.get("capturable")):
                for index in saved["state"].keys() & group["params"]:
                    saved["state"][index] = _with_step_on_cpu(saved["state"][index])
        return saved

    def _recipe(self, group: Group) -> Recipe:
        raise NotImplementedError

    @functools.cached_property
    def _plans(self) -> dict[int, Plan]:
        """For each group. Copies and pickles leave them behind."""
        return {}

    def _update_groups(self) -> None:
        for index, group in enumerate(self.param_groups):
            self._update(index, group["params"], self._recipe(group))

    def _update(self, index: int, params: Sequence[Tensor], recipe: Recipe) -> None:
        group, keys = self.param_groups[index], tuple(recipe.state)
        if group.get("differentiable"):
            with torch.enable_grad():
                self._update_each([p for p in params if p.grad is not None], group, recipe)
            return
        devices.check_not_captured(recipe, group)
        plan = self._plans.get(index)
        if plan is None or not plan.refresh(params, self.state, keys):
            plan = self._plans[index] = Plan(params, self.state, keys)
        if left := plan.update(recipe, group):
            with torch.no_grad():
                self._update_each(left, group, recipe)
            if plan.can_improve(self.state):
                del self._plans[index]

    def _update_each(self, params: list[Tensor], group: Group, recipe: Recipe) -> None:
        for param in params:
            state = [self._state_tensor(param, key, group) for key in recipe.state]
            grad: Any = param.grad
            if grad.layout == torch.strided:
                _update_dense(recipe, param, grad, state)
            else:
                _update_rows(recipe, param, grad.to_sparse().coalesce(), state)

    def _state_tensor(self, param: Tensor, key: str, group: Group) -> Tensor:
        """One entry of the state: created if missing, and converted if the parameter has been."""
        state = self.state[param]
        if state.get(key) is None:
            state[key] = self._initial_state(param, key, group)
        elif key not in COUNTERS:
            state[key] = _conformed(state[key], param, key)
        elif param.is_cpu and not memory.is_counter(state[key]) and not torch.is_grad_enabled():
            state[key] = self._initial_state(param, key, group).fill_(float(state[key].real))
        return state[key]

    def _initial_state(self, param: Tensor, key: str, group: Group) -> Tensor:
        if key not in COUNTERS:
            return torch.zeros_like(param)
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return torch.tensor(COUNTERS[key], dtype=dtype, device="cpu")


def _with_step_on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    step = state.get("step")
    return state | {"step": step.cpu()} if isinstance(step, Tensor) and not step.is_cpu else state


def _conformed(value: Tensor, param: Tensor, key: str) -> Tensor:
    if value.shape != param.shape:
        raise ValueError(
            f"the optimizer's {key!r} has shape {tuple(value.shape)}, "
            f"but its parameter has shape {tuple(param.shape)}"
        )
    value = value.to_dense() if value.is_sparse else value
    if memory.is_plain(param) and memory.is_packed(param):
        return _laid_out(value, param)
    return value.to(param.device, param.dtype)


def _laid_out(tensor: Tensor, model: Tensor) -> Tensor:
    """The tensor itself if it lines up with the model, and otherwise a copy that does."""
    return tensor if memory.lines_up(tensor, model) else torch.empty_like(model).copy_(tensor)


def _update_dense(recipe: Recipe, param: Tensor, grad: Tensor, state: list[Tensor]) -> None:
    if torch.is_grad_enabled() or not all(map(memory.is_plain, (param, *state))):
        recipe.run([param, grad, *state])
        return
    theta = param if memory.is_packed(param) else param.clone()
    packed = [
        value if key in COUNTERS else _laid_out(value, theta)
        for key, value in zip(recipe.state, state, strict=True)
    ]
    memory.update_one(recipe, [theta, _laid_out(grad, theta), *packed])
    for original, copy in zip((param, *state), (theta, *packed), strict=True):
        if copy is not original:
            original.copy_(copy)


def _update_rows(recipe: Recipe, param: Tensor, grad: Tensor, state: list[Tensor]) -> None:
    """Update the touched rows alone, as if they were the whole parameter."""
    index = tuple(grad.indices())
    tensors = {"param": param} | dict(zip(recipe.state, state, strict=True))
    rows = {key: _gather(value, index) for key, value in tensors.items() if key not in COUNTERS}
    theta, *row_state = (tensors | rows).values()
    _update_dense(recipe, theta, grad.values(), row_state)
    for key, values in rows.items():
        _scatter(tensors[key], index, values)


# Whole rows are copied several times faster than general indexing copies them.
def _gather(tensor: Tensor, index: tuple[Tensor, ...]) -> Tensor:
    return tensor.index_select(0, *index) if len(index) == 1 else tensor[index]


def _scatter(tensor: Tensor, index: tuple[Tensor, ...], values: Tensor) -> None:
    if len(index) == 1:
        tensor.index_copy_(0, index[0], values)
    else:
        tensor[index] = values
