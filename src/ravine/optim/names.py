"""Optimizers by the names that `ravine.fit` and the command line take."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch.optim.optimizer import ParamsT

# Each name's class in `ravine.optim`, and the options that set it apart.
_OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd": ("SGD", {"lr": 0.01}),
    "momentum": ("SGD", {"lr": 0.01, "momentum": 0.9}),
    "nesterov": ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    "adagrad": ("Adagrad", {}),
    "adadelta": ("Adadelta", {}),
    "rmsprop": ("RMSprop", {}),
    "adam": ("Adam", {}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "adamw": ("AdamW", {}),
    "adamax": ("Adamax", {}),
    "nadam": ("NAdam", {}),
    "muon": ("Muon", {}),
    "hf": ("HessianFree", {}),
    "lm": ("LevenbergMarquardt", {}),
    "lbfgs": ("LBFGS", {}),
    "cg": ("ConjugateGradient", {}),
    "newton": ("Newton", {}),
    "diagonal-newton": ("DiagonalNewton", {}),
}
NAMES = tuple(_OPTIMIZERS)


def create(name: str, params: torch.nn.Module | ParamsT, **options: Any) -> torch.optim.Optimizer:
    """The optimizer with one of the `NAMES`, in any letter case, for a model or its parameters."""
    from torch.nn import Module  # here, so that listing the names does not load torch

    key = name.strip().lower().replace("_", "-")
    if key not in _OPTIMIZERS:
        raise ValueError(f"unknown optimizer {name!r}; choose from {', '.join(NAMES)}")
    class_name, defaults = _OPTIMIZERS[key]
    if isinstance(params, Module) and key != "muon":  # Muon reads the model's layers
        params = params.parameters()
    optimizer = getattr(importlib.import_module("ravine.optim"), class_name)
    return optimizer(params, **defaults | options)
