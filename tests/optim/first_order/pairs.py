"""The oracles: torch's own optimizers with `foreach=False`, and for Muon an SVD."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ravine import optim

NAMES = ["SGD", "Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW", "Adamax", "NAdam"]
# With every kind of state in use. Large rates magnify mistakes.
FULL = {name: {"lr": 0.1} for name in NAMES} | {
    "SGD": {"lr": 0.1, "momentum": 0.9},
    "RMSprop": {"lr": 0.1, "momentum": 0.5, "centered": True},
    "Adam": {"lr": 0.1, "amsgrad": True},
}
VARIANTS = [
    *((name, {}) for name in NAMES),
    *((name, FULL[name] | {"weight_decay": 0.2, "maximize": True}) for name in NAMES),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "lr": 1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1}),
    ("Adadelta", {"rho": 0.5, "eps": 0.1}),
    ("RMSprop", {"alpha": 0.5, "eps": 0.1}),
    ("Adam", {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 3, "decoupled_weight_decay": True}),
    ("Adamax", {"betas": (0.5, 0.6), "eps": 0.1}),
    ("NAdam", {"momentum_decay": 0.5, "weight_decay": 3, "decoupled_weight_decay": True}),
]
every_rule = pytest.mark.parametrize("name", NAMES)


def parameters(*shapes, **options):
    return [nn.Parameter(torch.randn(shape, **options)) for shape in shapes or [(5, 7), (3,)]]


class Pair:
    """Ours and torch's, on equal parameters."""

    def __init__(self, name, params=None, **options):
        options = options or FULL[name]
        self.params = params or parameters()
        self.twins = [nn.Parameter(p.detach().clone()) for p in self.params]
        self.ours = getattr(optim, name)(self.params, **options)
        plain = {k: v for k, v in options.items() if k not in ("fused", "foreach", "capturable")}
        self.theirs = getattr(torch.optim, name)(self.twins, **plain, foreach=False)

    def step(self, count=1, gradient=lambda p: p.new_empty(p.shape).normal_()):
        for _ in range(count):
            for p, twin in zip(self.params, self.twins, strict=True):
                p.grad = gradient(p)
                twin.grad = None if p.grad is None else p.grad.clone()
            self.ours.step()
            self.theirs.step()
        return self

    def check(self, **tolerances):
        if not tolerances and self.params[0].dtype == torch.float64:
            tolerances = {"rtol": 1e-11, "atol": 1e-12}
        assert_close(self.params, self.twins, **tolerances)
        ours, theirs = self.ours.state_dict()["state"], self.theirs.state_dict()["state"]
        assert_close(ours, theirs, **tolerances)


def by_svd(matrix, rounds=5):
    """Muon's iteration, on the singular values themselves."""
    u, s, vt = torch.linalg.svd(matrix.double() / matrix.double().norm(), full_matrices=False)
    for _ in range(rounds):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vt
