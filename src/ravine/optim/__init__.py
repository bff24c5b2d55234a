"""Optimizers. Every name of `torch.optim` that ravine does not define is passed through."""

import importlib
from typing import Any

import lazy_loader

# ravine's own names are listed in __init__.pyi and load on first use.
_own, _, _OWN_NAMES = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in _OWN_NAMES:
        return _own(name)
    if name == "__all__":
        return __dir__()
    if not name.startswith("_") and hasattr(theirs := importlib.import_module("torch.optim"), name):
        return getattr(theirs, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*_OWN_NAMES, *importlib.import_module("torch.optim").__all__})
