"""`torch.optim.optimizer` itself, importable under ravine's name."""

import importlib
import sys

from torch.optim.optimizer import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = importlib.import_module("torch.optim.optimizer")
