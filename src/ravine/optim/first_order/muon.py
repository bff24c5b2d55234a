"""Muon (Jordan et al. 2024): orthogonalised momentum for hidden matrices, AdamW for the rest."""

import functools
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from ravine import linalg

from . import rules, shards
from .base import FirstOrder
from .newton_schulz import orthogonalise
from .recipe import Group, Recipe

# The size of a step for a matrix of so many rows and columns, relative to the learning rate.
_SCALES = {
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
}
# Larger stacks multiply no faster. They would cost memory, and on a CPU would leave the cache.
_STACK_ELEMENTS, _CPU_STACK_ELEMENTS = 1 << 24, 1 << 19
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
        settings |= {"decoupled": True, "maximize": False, "amsgrad": False, "form": "torch"}
        return Recipe(rules.adam, {"step": "step", "exp_avg": "m", "exp_avg_sq": "v"}, settings)

    def _update_groups(self) -> None:
        for index, group in enumerate(self.param_groups):
            alike, others = defaultdict(list), []
            for param in group["params"]:
                if not (group["use_muon"] and _is_matrix(param)):
                    others.append(param)
                elif param.grad is not None:
                    key = (param.shape, param.dtype, param.device, shards.division(param))
                    alike[key].append(param)
            for matrices in alike.values():
                with torch.no_grad():
                    for stack in _stacks(matrices):
                        self._update_matrices(stack, group)
            if others:
                self._update(index, others, self._recipe(group))

    def _update_matrices(self, params: list[Tensor], group: Group) -> None:
        """Matrices of one shape share each product."""
        first, lr = params[0], float(group["lr"])
        orthogonalised = functools.partial(_orthogonalised, group=group)
        steps = shards.on_whole(orthogonalised, self._momenta(params, group), first)
        scale = _SCALES[group["adjust_lr_fn"] or "original"](len(first), first.shape[1:].numel())
        thetas = [shards.local(param, param) for param in params]
        if group["weight_decay"]:
            torch._foreach_mul_(thetas, 1 - lr * group["weight_decay"])
        torch._foreach_add_(thetas, steps.unbind(), alpha=-lr * scale)
        torch.autograd.graph.increment_version(params)

    def _momenta(self, params: list[Tensor], group: Group) -> Tensor:
        """Advance each velocity, and return a stack of the directions to orthogonalise."""
        grads = [shards.aligned(param.grad, param) for param in params]
        velocities = [
            shards.local(self._state_tensor(p, "momentum_buffer", group), p) for p in params
        ]
        torch._foreach_lerp_(velocities, grads, 1 - group["momentum"])
        stack = linalg.empty((len(params), *grads[0].shape), grads[0])
        for grad, velocity, direction in zip(grads, velocities, stack.unbind(), strict=True):
            torch.lerp(grad, velocity, group["momentum"] if group["nesterov"] else 1, out=direction)
        return stack


def _orthogonalised(stack: Tensor, group: Group) -> Tensor:
    x = stack.flatten(2).to(torch.promote_types(stack.dtype, torch.float32))
    x /= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=group["eps"])
    return orthogonalise(x, group["ns_coefficients"], group["ns_steps"]).view(stack.shape)


def _stacks(matrices: list[Tensor]) -> list[list[Tensor]]:
    first = matrices[0]
    elements = _CPU_STACK_ELEMENTS if first.is_cpu else _STACK_ELEMENTS
    count = max(1, elements // first.numel()) * shards.ranks(first)
    return [matrices[start : start + count] for start in range(0, len(matrices), count)]


def _is_matrix(param: Tensor) -> bool:
    sparse = param.grad is not None and param.grad.layout != torch.strided
    return param.ndim > 1 and 1 < len(param) < param.numel() and not (sparse or param.is_complex())


def _groups(model: nn.Module) -> list[Group]:
    """The hidden matrices, then everything else."""
    outer = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    spared = {param for module in (*outer, *_output_layers(model)) for param in module.parameters()}
    hidden: list[Tensor] = []
    rest: list[Tensor] = []
    for param in model.parameters():
        (hidden if _is_matrix(param) and param not in spared else rest).append(param)
    groups = [{"params": hidden, "use_muon": True}, {"params": rest, "use_muon": False}]
    return [group for group in groups if group["params"]]


def _output_layers(model: nn.Module) -> list[nn.Module]:
    """The last layer of each child that is named like an output or, with none, of the model."""
    children = dict(model.named_children())
    if len(children) == 1 and not children.keys() & _OUTPUT_NAMES:  # as DDP and compile wrap it
        return _output_layers(*children.values())
    heads = [child for name, child in children.items() if name in _OUTPUT_NAMES]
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
