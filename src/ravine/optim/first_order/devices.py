"""What runs a recipe on an accelerator: torch's fastest code where it has the rule, else ours."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import generated, lists
from .lists import Columns
from .recipe import Group, Recipe

Engine = Callable[[Recipe, Columns], None]

KINDS = ("cuda", "mps", "xpu")
# Each of torch's functions has the name of our rule, and takes these lists after θ and g.
_TORCHS_STATE = {
    "sgd": ("momentum_buffer",),
    "adagrad": ("sum", "step"),
    "adadelta": ("square_avg", "acc_delta", "step"),
    "rmsprop": ("square_avg", "grad_avg", "momentum_buffer", "step"),
    "adam": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"),
    "adamax": ("exp_avg", "exp_inf", "step"),
    "nadam": ("exp_avg", "exp_avg_sq", "mu_product", "step"),
}
_OUR_NAMES = {"alpha": "rho", "decoupled_weight_decay": "decoupled", "momentum_decay": "warmup"}


def holds(tensor: Any) -> bool:
    """Whether this is an ordinary real tensor on an accelerator."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.device.type in KINDS
        and torch._C._has_storage(tensor)  # which sparse tensors and torch.func's wrappers lack
        and tensor.is_floating_point()
    )


def engine(recipe: Recipe, group: Group, theta: Tensor) -> Engine | None:
    """None where the user has chosen one of torch's modes, which torch's own step then runs."""
    if group.get("capturable") or group.get("foreach") is False or group.get("fused") is False:
        return None
    underflows = theta.dtype == torch.float16 and "eps" in recipe.settings
    torch_has_it = recipe.is_torchs() and not underflows
    if torch_has_it and not group.get("foreach") and _fuses(recipe.rule.__name__, theta.device):
        return fused
    if group.get("fused") and generated.supports(theta):
        return generated.run
    return foreach if torch_has_it else lists.run


def fused(recipe: Recipe, columns: Columns) -> None:
    _call_torch(recipe, columns, fused=True, foreach=False)


def foreach(recipe: Recipe, columns: Columns) -> None:
    _call_torch(recipe, columns, foreach=True)


def check_not_captured(recipe: Recipe, group: Group) -> None:
    """A CUDA graph would replay the step with its count frozen."""
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    if capturing and "step" in recipe.state and not group.get("capturable"):
        raise RuntimeError("a step can be captured in a CUDA graph only with capturable=True")


def _call_torch(recipe: Recipe, columns: Columns, **mode: bool) -> None:
    name, state = recipe.rule.__name__, dict(zip(recipe.state, columns[2:], strict=True))
    function, names = _torchs_function(name)
    given = {theirs: recipe.settings[ours] for theirs, ours in names if ours in recipe.settings}
    options = {key: _number(value) for key, value in given.items() if key != "lr"}
    options["lr"] = given["lr"] if mode.get("fused") else float(given["lr"])
    operands = [state.get(key, []) for key in _TORCHS_STATE[name]]
    function(*columns[:2], *operands, **options, **mode)


def _number(setting: Any) -> Any:
    return setting if isinstance(setting, bool) else float(setting or 0)


@functools.cache
def _torchs_function(name: str) -> tuple[Callable[..., None], list[tuple[str, str]]]:
    """The function, and its name and ours for each argument."""
    function = getattr(importlib.import_module(f"torch.optim.{name}"), name)
    arguments = inspect.signature(function).parameters
    return function, [(each, _OUR_NAMES.get(each, each)) for each in arguments]


@functools.cache
def _fuses(name: str, device: torch.device) -> bool:
    operator = f"_fused_{name}_"
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return hasattr(torch, operator) and has_kernel(f"aten::{operator}", device.type.upper())
