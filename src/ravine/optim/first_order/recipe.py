"""A rule with its settings and the state that it keeps: all that a step needs to know."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from . import rules

Group = dict[str, Any]

# State that is one number for a whole parameter, and its value before the first step.
COUNTERS = {"step": 0.0, "mu_product": 1.0}
# State under a square root in a denominator. In float16 it would vanish for gradients under 0.005
# while the numerator lived on, and the step would explode; so it is rounded up instead.
_SQUARES = {"exp_avg_sq", "max_exp_avg_sq", "square_avg", "sum"}
_SMALLEST_FLOAT16 = 2.0**-24


class Recipe(NamedTuple):
    rule: rules.Rule
    state: dict[str, str]  # each key in the optimizer's state, and the rule's symbol for it
    settings: dict[str, Any]  # the keyword arguments of `rules.update`

    def is_torchs(self) -> bool:
        """Whether torch has code for the same rule in the same form."""
        return self.settings.get("form", "torch") == "torch" and "grad_scale" not in self.settings

    def evaluate(self, operands: Sequence[rules.X], dtype: torch.dtype) -> list[rules.X]:
        """From θ, g and the state, the new θ and state, which will be stored as `dtype`."""
        theta, g, *state = operands
        s = SimpleNamespace(**dict(zip(self.state.values(), state, strict=True)))
        results = [rules.update(self.rule, theta, g, s, **self.settings)]
        for key, symbol in self.state.items():
            value = getattr(s, symbol)
            if dtype == torch.float16 and key in _SQUARES:
                value = value.clamp(_SMALLEST_FLOAT16).where(value != 0, 0.0)
            results.append(value)
        return results

    def run(self, operands: Sequence[torch.Tensor]) -> None:
        """Update θ and the state in place with tensor operations, on any device."""
        theta, _, *state = operands
        results = self.evaluate([_widened(each) for each in operands], theta.dtype)
        for target, result in zip((theta, *state), results, strict=True):
            (torch.view_as_real(target) if target.is_complex() else target).copy_(result)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Real numbers of at least 32 bits, copied where autograd needs the old values."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return tensor.to(dtype, copy=torch.is_grad_enabled())
