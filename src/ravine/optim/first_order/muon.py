"""Muon (Jordan et al. 2024): orthogonalised momentum for hidden matrices, AdamW for the rest."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from . import rules
from .base import FirstOrder, Group
from .newton_schulz import orthogonalise, working_type
from .recipe import Recipe

# The size of a step for a matrix of so many rows and columns, relative to the learning rate.
_SCALES = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}
_STACK_ELEMENTS = 1 << 22  # larger stacks multiply no faster, and would cost memory
_OUTPUT_NAMES = {"classifier", "head", "lm_head", "output", "output_layer", "readout"}
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


class Muon(FirstOrder):
    """One optimizer for a whole model, with one learning rate and one decoupled weight decay.

    A hidden matrix steps along its Nesterov momentum with all singular values brought near 1:
    θ ← (1 − ηλ)θ − η·0.2·√max(rows, columns)·X. Convolution filters count as matrices.

    Given a model, embeddings and the output layer go to AdamW. Given parameters, a group with
    `"use_muon": False` does. Vectors, complex parameters and sparse gradients always do.

    The arguments before `betas` are those of `torch.optim.Muon`, whose default scale is
    `adjust_lr_fn="original"`. `betas` and `adamw_eps` are AdamW's.
    """

    def __init__(
        self,
        params: nn.Module | ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "adamw_eps": adamw_eps,
            "use_muon": True,
        }
        _check(defaults)
        super().__init__(_groups(params) if isinstance(params, nn.Module) else params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # torch's Muon saves none of AdamW's options
            group.update(self.defaults | group)

    def _recipe(self, group: Group) -> Recipe:
        beta1, beta2 = group["betas"]
        settings = {"lr": group["lr"], "weight_decay": group["weight_decay"] or None}
        settings |= {"beta1": beta1, "beta2": beta2, "eps": group["adamw_eps"]}
        settings |= {"decoupled": True, "amsgrad": False, "form": "torch"}
        return Recipe(rules.adam, {"step": "step", "exp_avg": "m", "exp_avg_sq": "v"}, settings)

    def _update_groups(self) -> None:
        for index, group in enumerate(self.param_groups):
            alike, others = defaultdict(list), []
            for param in group["params"]:
                if not (group["use_muon"] and _is_matrix(param)):
                    others.append(param)
                elif param.grad is not None:
                    alike[len(param), param.numel(), param.dtype, param.device].append(param)
            for (_, size, _, _), matrices in alike.items():
                count = max(1, _STACK_ELEMENTS // size)
                for start in range(0, len(matrices), count):
                    self._update_matrices(matrices[start : start + count], group)
            if others:
                self._update(index, others, self._recipe(group))

    def _update_matrices(self, params: list[Tensor], group: Group) -> None:
        """Matrices of one shape share each product."""
        with torch.no_grad(), torch.autocast(params[0].device.type, enabled=False):
            dtype = working_type(params[0])
            stack = torch.stack([self._direction(param, group).to(dtype) for param in params])
            stack = orthogonalise(stack, group["ns_coefficients"], group["ns_steps"])
            lr, scale = float(group["lr"]), _SCALES[group["adjust_lr_fn"] or "original"]
            for param, x in zip(params, stack, strict=True):
                if group["weight_decay"]:
                    param.mul_(1 - lr * group["weight_decay"])
                param.sub_(x.view(param.shape), alpha=lr * scale(*x.shape))

    def _direction(self, param: Any, group: Group) -> Tensor:
        """The momentum as a matrix of unit Frobenius norm."""
        velocity = self._state_tensor(param, "momentum_buffer", group)
        velocity.lerp_(param.grad, 1 - group["momentum"])
        x = param.grad.lerp(velocity, group["momentum"]) if group["nesterov"] else velocity.clone()
        x = x.flatten(1).to(torch.promote_types(x.dtype, torch.float32))
        return x.div_(torch.linalg.vector_norm(x).clamp_(min=group["eps"]))


def _is_matrix(param: Tensor) -> bool:
    sparse = param.grad is not None and param.grad.layout != torch.strided
    return param.ndim > 1 and 1 < len(param) < param.numel() and not (sparse or param.is_complex())


def _groups(model: nn.Module) -> list[Group]:
    """The hidden matrices, then everything else."""
    outer = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    spared = {param for module in (*outer, *_output_layers(model)) for param in module.parameters()}
    hidden, rest = [], []
    for param in model.parameters():
        (hidden if _is_matrix(param) and param not in spared else rest).append(param)
    groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]
    return [group for group in groups if group["params"]]


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """The last layer of each child that is named like an output or, with none, of the model."""
    heads = [child for name, child in model.named_children() if name in _OUTPUT_NAMES]
    for candidates in (heads, [model]):
        layers = [[m for m in each.modules() if isinstance(m, _LAYERS)] for each in candidates]
        if any(layers):
            return [each[-1] for each in layers if each]
    return []


def _check(options: Group) -> None:
    for name in ("lr", "weight_decay", "eps", "ns_steps", "adamw_eps"):
        if not options[name] >= 0:
            raise ValueError(f"{name} must be at least 0, not {options[name]}")
    if not all(0 <= beta < 1 for beta in (options["momentum"], *options["betas"])):
        given = f"{options['momentum']} and {options['betas']}"
        raise ValueError(f"momentum and betas must be at least 0 and below 1, not {given}")
    if options["adjust_lr_fn"] not in (None, *_SCALES):
        choices = " or ".join(map(repr, _SCALES))
        raise ValueError(f"adjust_lr_fn must be {choices}, not {options['adjust_lr_fn']!r}")
