"""torch's eight classic optimizers: its arguments, defaults, results and `state_dict`.

Each subclasses torch's own, and adds one keyword, `textbook`, for the form in the papers. The
four that torch does not fuse also gain its `fused`, which on a GPU runs them as one kernel.
"""

import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import memory, rules
from .base import FirstOrder
from .recipe import Group, Recipe


class _DropIn(FirstOrder):
    def _add_options(self, **options: bool | None) -> None:
        # With this off, GradScaler unscales and skips steps itself, even for `fused=True`.
        self._step_supports_amp_scaling = False
        for name, value in options.items():
            if value:  # stored only when set, so that the groups are otherwise exactly torch's
                self.defaults[name] = value
                for group in self.param_groups:
                    group.setdefault(name, value)

    def _update_each(self, params: list[Tensor], group: Group, recipe: Recipe) -> None:
        ours: list[Tensor] = []
        theirs: list[Tensor] = []
        for param in params:
            suits = not group.get("textbook") and self._suits_torch(param, group)
            (theirs if suits else ours).append(param)
        super()._update_each(ours, group, recipe)
        if theirs:
            self._update_with_torch(theirs, group)

    def _suits_torch(self, param: Any, group: Group) -> bool:
        """Whether torch's own code is right here, and faster than the rule on tensors."""
        if param.grad.layout != torch.strided:
            return param.layout != torch.strided
        if group["differentiable"]:
            return True
        underflows = param.dtype == torch.float16 and "eps" in group
        insisted = not param.is_cpu and (group.get("fused") or group.get("capturable"))
        return not memory.is_plain(param) and (bool(insisted) or not underflows)

    def _update_with_torch(self, params: list[Any], group: Group) -> None:
        group = group | {"params": params}
        if any(param.is_cpu or param.grad.is_sparse for param in params):
            group |= {"fused": False, "capturable": False}
        owners = (kind for kind in type(self).__mro__ if kind.__module__.startswith("torch.optim"))
        stand_in: Any = object.__new__(next(owners))
        stand_in.__dict__ = self.__dict__ | {"param_groups": [group]}
        inspect.unwrap(type(stand_in).step)(stand_in)


_Class = TypeVar("_Class", bound=type[_DropIn])


def _with_torch_signature(cls: _Class) -> _Class:
    """Show torch's arguments to `help` and to tools that build optimizers from their signatures."""
    original = getattr(torch.optim, cls.__name__).__init__
    theirs = inspect.signature(original)
    added: dict[str, bool | None] = {} if "fused" in theirs.parameters else {"fused": None}
    added["textbook"] = False

    def __init__(self: _DropIn, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name, None) for name in added}
        original(self, *args, **kwargs)
        self._add_options(**options)

    keyword = inspect.Parameter.KEYWORD_ONLY
    ours = [inspect.Parameter(name, keyword, default=value) for name, value in added.items()]
    signature = theirs.replace(parameters=[*theirs.parameters.values(), *ours])
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    return cls


def _shared(group: Group) -> dict[str, Any]:
    return {
        "lr": group["lr"],
        "weight_decay": group["weight_decay"] or None,
        "decoupled": bool(group.get("decoupled_weight_decay")),
        "maximize": bool(group["maximize"]),
    }


def _with_form(group: Group) -> dict[str, Any]:
    return _shared(group) | {"form": "textbook" if group.get("textbook") else "torch"}


def _with_betas(group: Group) -> dict[str, Any]:
    beta1, beta2 = group["betas"]
    return _with_form(group) | {"beta1": beta1, "beta2": beta2, "eps": group["eps"]}


@_with_torch_signature
class SGD(_DropIn, torch.optim.SGD):
    """Gradient descent, with classical or Nesterov momentum.

    `textbook=True` puts the learning rate inside the velocity: v ← γv + ηg; θ ← θ − v.
    """

    def _recipe(self, group: Group) -> Recipe:
        settings = _with_form(group)
        settings["momentum"] = group["momentum"] or None
        settings["dampening"] = group["dampening"]
        settings["nesterov"] = bool(group["nesterov"])
        return Recipe(rules.sgd, {"momentum_buffer": "v"} if group["momentum"] else {}, settings)

    def _suits_torch(self, param: Any, group: Group) -> bool:
        if param.grad.is_sparse and not group["weight_decay"]:
            return True  # torch keeps a sparse velocity, which moves rows after their last gradient
        if group["momentum"] and group["dampening"] and not param.grad.is_sparse:
            starting = self.state[param].get("momentum_buffer") is None  # torch's first is undamped
            return starting or super()._suits_torch(param, group)
        return super()._suits_torch(param, group)

    def _update_with_torch(self, params: list[Any], group: Group) -> None:
        super()._update_with_torch(params, group)
        for state in (self.state[param] for param in params if group["momentum"]):
            if state["momentum_buffer"].is_sparse:  # or it would gain entries at every step
                state["momentum_buffer"] = state["momentum_buffer"].coalesce()


@_with_torch_signature
class Adagrad(_DropIn, torch.optim.Adagrad):
    """Divides by the root of the sum of all squared gradients so far.

    `textbook=True` puts ε under the root.
    """

    def _recipe(self, group: Group) -> Recipe:
        settings = _with_form(group) | {"eps": group["eps"], "lr_decay": group["lr_decay"]}
        return Recipe(rules.adagrad, {"step": "step", "sum": "G"}, settings)

    def _initial_state(self, param: Tensor, key: str, group: Group) -> Tensor:
        state = super()._initial_state(param, key, group)
        start = self.defaults["initial_accumulator_value"]
        return state.fill_(start * (1 + 1j if param.is_complex() else 1)) if key == "sum" else state


@_with_torch_signature
class Adadelta(_DropIn, torch.optim.Adadelta):
    """Scales the gradient by the ratio of recent steps to recent gradients.

    torch's form is the textbook's, so `textbook=True` changes nothing.
    """

    def _recipe(self, group: Group) -> Recipe:
        settings = _shared(group) | {"rho": group["rho"], "eps": group["eps"]}
        state = {"step": "step", "square_avg": "E", "acc_delta": "D"}
        return Recipe(rules.adadelta, state, settings)


@_with_torch_signature
class RMSprop(_DropIn, torch.optim.RMSprop):
    """Divides by the root of a running mean of squared gradients.

    `textbook=True` puts ε under the root.
    """

    def _recipe(self, group: Group) -> Recipe:
        settings = _with_form(group) | {"rho": group["alpha"], "eps": group["eps"]}
        settings["momentum"] = group["momentum"] or None
        settings["centered"] = bool(group["centered"])
        state = {"step": "step", "square_avg": "E"}
        if group["momentum"]:
            state["momentum_buffer"] = "v"
        if group["centered"]:
            state["grad_avg"] = "m"
        return Recipe(rules.rmsprop, state, settings)


@_with_torch_signature
class Adam(_DropIn, torch.optim.Adam):
    """Running means of the gradient and its square, corrected for starting at zero.

    `textbook=True` with `amsgrad=True` drops that correction.
    """

    def _recipe(self, group: Group) -> Recipe:
        settings = _with_betas(group)
        settings["amsgrad"] = bool(group["amsgrad"])
        state = {"step": "step", "exp_avg": "m", "exp_avg_sq": "v"}
        if group["amsgrad"]:
            state["max_exp_avg_sq"] = "w"
        return Recipe(rules.adam, state, settings)


@_with_torch_signature
class AdamW(Adam, torch.optim.AdamW):
    """Adam, with the weights decayed directly and not through the gradient."""


@_with_torch_signature
class Adamax(_DropIn, torch.optim.Adamax):
    """Adam with a decaying maximum in place of the root mean square.

    `textbook=True` drops ε, and leaves a weight alone until it has had a gradient.
    """

    def _recipe(self, group: Group) -> Recipe:
        state = {"step": "step", "exp_avg": "m", "exp_inf": "u"}
        return Recipe(rules.adamax, state, _with_betas(group))


@_with_torch_signature
class NAdam(_DropIn, torch.optim.NAdam):
    """Adam with Nesterov momentum.

    `textbook=True` holds the momentum at β₁, with no warm-up.
    """

    def _recipe(self, group: Group) -> Recipe:
        settings = _with_betas(group) | {"warmup": group["momentum_decay"]}
        state = {"step": "step", "mu_product": "mu_product", "exp_avg": "m", "exp_avg_sq": "v"}
        return Recipe(rules.nadam, state, settings)
