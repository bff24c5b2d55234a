"""What every second-order optimizer shares: the closure contract, rollback and state."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ravine import ranks
from ravine.curvature.closures import Closure
from ravine.curvature.objective import Objective
from ravine.curvature.parameters import Parameters
from ravine.curvature.problem import Problem
from ravine.optim.lean import LeanOptimizer

State = dict[str, Any]


class SecondOrder(LeanOptimizer):
    """An optimizer that moves all its parameters together, as one vector.

    A subclass's `step` does its work inside `with self._stepping(closure) as (problem, state)`.
    Groups may differ in `lr` and `weight_decay`; every other option is the same for all.
    """

    _problem_type: type[Problem] = Problem

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = self.defaults | param_group
        for name in ("lr", "weight_decay"):
            if not 0 <= options.get(name, 0) < math.inf:
                raise ValueError(f"{name} must be finite and not negative, got {options[name]}")
        for name in self.defaults.keys() - {"lr", "weight_decay"}:
            if options[name] != self.defaults[name]:
                raise ValueError(f"{name} applies to all parameters, so a group cannot set it")
        super().add_param_group(param_group)

    @property
    def _options(self) -> dict[str, Any]:
        return self.param_groups[0]

    @contextmanager
    def _stepping(self, closure: Closure | Objective | None) -> Iterator[tuple[Problem, State]]:
        """A step that happens whole or not at all.

        `state` is a shallow copy that is kept only on success: replace its tensors and lists,
        never change them in place. It holds no strings, which `load_state_dict` would mangle.
        """
        problem, state = self._begin(closure)
        start = problem.origin
        try:
            with torch.no_grad():
                yield problem, state
        except BaseException:
            problem.params.write(start)
            problem.replay.undo()
            raise
        self.state[self._options["params"][0]] = state

    def _begin(self, closure: Closure | Objective | None) -> tuple[Problem, State]:
        if closure is None:
            raise ValueError(
                f"{type(self).__name__}.step needs a closure that runs the forward pass and "
                "returns (loss, outputs), without calling backward"
            )
        everything = [p for group in self.param_groups for p in group["params"]]
        params = Parameters([p for p in everything if p.requires_grad])
        decayed = any(group.get("weight_decay") for group in self.param_groups)
        decay = self._spread("weight_decay", params) if decayed else None
        if isinstance(closure, Objective) and everything[0] not in self.state:
            ranks.copy_from_first(list(params))  # from then on, all ranks take the same steps
        problem = self._problem_type(closure, params, decay)
        layout = [i for i, p in enumerate(everything) if p.requires_grad]
        state = self.state.get(everything[0], {})
        if state.get("layout") != layout:  # flat vectors from before a freeze no longer fit
            state = {"layout": layout}
        return problem, _converted(state, params)

    def _rates(self, params: Parameters) -> float | Tensor:
        """`lr`, as one number where the groups agree and otherwise for each element."""
        rates = {float(group["lr"]) for group in self.param_groups}
        return rates.pop() if len(rates) == 1 else self._spread("lr", params)

    def _spread(self, option: str, params: Parameters) -> Tensor:
        values = {id(p): group[option] for group in self.param_groups for p in group["params"]}
        vector = params.zeros()
        for p, part in zip(params, params.split(vector), strict=True):
            part.fill_(values[id(p)])
        return vector


def _converted(value: Any, params: Parameters) -> Any:
    """A copy of the state that follows the model through `.double()` or `.to(device)`."""
    if isinstance(value, dict):
        return {key: _converted(each, params) for key, each in value.items()}
    if isinstance(value, list):
        return [_converted(each, params) for each in value]
    return value.to(params.device, params.dtype) if isinstance(value, Tensor) else value
