"""The seven optimizers of Keras 2.1, with its arguments and its results.

All take `clipnorm`, which scales the gradients down to that joint norm, and `clipvalue`, which then
limits each element. Neither changes `.grad`. `decay` makes the rate lr / (1 + decay·(t − 1)), and
`epsilon=None` means 1e-7.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .first_order import rules, shards
from .first_order.base import FirstOrder
from .first_order.recipe import Group, Recipe

__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "Adamax", "Nadam", "RMSprop"]


class _Keras(FirstOrder):
    def __init__(
        self,
        params: ParamsT,
        options: Group,
        *,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
    ) -> None:
        options |= {"clipnorm": clipnorm, "clipvalue": clipvalue}
        for name, value in options.items():
            if value is not None and not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}")
            if name in ("beta_1", "beta_2") and not value < 1:
                raise ValueError(f"{name} must be below 1, not {value}")
            if name == "rho" and not value <= 1:
                raise ValueError(f"rho must be at most 1, not {value}")
        super().__init__(params, options)

    def _update_groups(self) -> None:
        clips = any(group["clipnorm"] for group in self.param_groups)
        norm = self._gradient_norm() if clips else 0.0
        for index, group in enumerate(self.param_groups):
            recipe = self._recipe(group)
            limit = group["clipnorm"]
            recipe.settings.update(
                lr=group["lr"],
                lr_decay=group.get("decay") or None,
                grad_scale=(limit / norm if norm >= limit else 1.0) if limit else None,
                grad_limit=group["clipvalue"] or None,
            )
            self._update(index, group["params"], recipe)

    @torch.no_grad()
    def _gradient_norm(self) -> float:
        grads = [p.grad for group in self.param_groups for p in group["params"]]
        dense = [g.coalesce().values() if g.is_sparse else g for g in grads if g is not None]
        # A float16 norm would overflow, and just when clipping is needed.
        parts = [g.norm(dtype=torch.float32) if g.itemsize < 4 else g for g in dense]
        total: Any = torch.nn.utils.get_total_norm(parts)
        return float(total.full_tensor() if shards.is_sharded(total) else total)

    def _initial_state(self, param: Tensor, key: str, group: Group) -> Tensor:
        state = super()._initial_state(param, key, group)
        return state.double() if param.dtype == torch.float64 else state


def _epsilon(group: Group) -> float:
    return 1e-7 if group["epsilon"] is None else group["epsilon"]


def _moments(group: Group) -> dict[str, Any]:
    betas = {"beta1": group["beta_1"], "beta2": group["beta_2"]}
    return betas | {"eps": _epsilon(group), "form": "keras"}


class SGD(_Keras):
    """v ← γv + ηg; θ ← θ − v, or θ − (γv + ηg) with `nesterov`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        momentum: float = 0.0,
        decay: float = 0.0,
        nesterov: bool = False,
        **clipping: float | None,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "decay": decay, "nesterov": nesterov}
        super().__init__(params, options, **clipping)

    def _recipe(self, group: Group) -> Recipe:
        settings = {"momentum": group["momentum"] or None, "nesterov": bool(group["nesterov"])}
        state = {"step": "step"} | ({"momentum_buffer": "v"} if group["momentum"] else {})
        return Recipe(rules.sgd, state, settings | {"dampening": 0.0, "form": "keras"})


class Adagrad(_Keras):
    """G ← G + g²; θ ← θ − ηg/(√G + ε)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.01,
        epsilon: float | None = None,
        decay: float = 0.0,
        **clipping: float | None,
    ) -> None:
        super().__init__(params, {"lr": lr, "epsilon": epsilon, "decay": decay}, **clipping)

    def _recipe(self, group: Group) -> Recipe:
        settings = {"eps": _epsilon(group), "form": "keras"}
        return Recipe(rules.adagrad, {"step": "step", "sum": "G"}, settings)


class Adadelta(_Keras):
    """The textbook rule, times the learning rate."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rho: float = 0.95,
        epsilon: float | None = None,
        decay: float = 0.0,
        **clipping: float | None,
    ) -> None:
        options = {"lr": lr, "rho": rho, "epsilon": epsilon, "decay": decay}
        super().__init__(params, options, **clipping)

    def _recipe(self, group: Group) -> Recipe:
        state = {"step": "step", "square_avg": "E", "acc_delta": "D"}
        return Recipe(rules.adadelta, state, {"rho": group["rho"], "eps": _epsilon(group)})


class RMSprop(_Keras):
    """E ← ρE + (1 − ρ)g²; θ ← θ − ηg/(√E + ε)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        rho: float = 0.9,
        epsilon: float | None = None,
        decay: float = 0.0,
        **clipping: float | None,
    ) -> None:
        options = {"lr": lr, "rho": rho, "epsilon": epsilon, "decay": decay}
        super().__init__(params, options, **clipping)

    def _recipe(self, group: Group) -> Recipe:
        settings = {"rho": group["rho"], "eps": _epsilon(group), "form": "keras"}
        settings |= {"momentum": None, "centered": False}
        return Recipe(rules.rmsprop, {"step": "step", "square_avg": "E"}, settings)


class Adam(_Keras):
    """Adam with ε added to √v before the bias correction."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = None,
        decay: float = 0.0,
        amsgrad: bool = False,
        **clipping: float | None,
    ) -> None:
        options = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "decay": decay}
        super().__init__(params, options | {"amsgrad": amsgrad}, **clipping)

    def _recipe(self, group: Group) -> Recipe:
        state = {"step": "step", "exp_avg": "m", "exp_avg_sq": "v"}
        if group["amsgrad"]:
            state["max_exp_avg_sq"] = "w"
        return Recipe(rules.adam, state, _moments(group) | {"amsgrad": bool(group["amsgrad"])})


class Adamax(_Keras):
    """u ← max(β₂u, |g|); θ ← θ − ηm̂/(u + ε)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = None,
        decay: float = 0.0,
        **clipping: float | None,
    ) -> None:
        options = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "decay": decay}
        super().__init__(params, options, **clipping)

    def _recipe(self, group: Group) -> Recipe:
        state = {"step": "step", "exp_avg": "m", "exp_inf": "u"}
        return Recipe(rules.adamax, state, _moments(group))


class Nadam(_Keras):
    """Adam with Nesterov momentum β₁(1 − 0.5·0.96^(schedule_decay·t))."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float | None = None,
        schedule_decay: float = 0.004,
        **clipping: float | None,
    ) -> None:
        options = {"lr": lr, "beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(params, options | {"schedule_decay": schedule_decay}, **clipping)

    def _recipe(self, group: Group) -> Recipe:
        state = {"step": "step", "mu_product": "mu_product", "exp_avg": "m", "exp_avg_sq": "v"}
        return Recipe(rules.nadam, state, _moments(group) | {"warmup": group["schedule_decay"]})
