"""`torch.optim.lr_scheduler` itself, importable under ravine's name."""

import importlib
import sys

from torch.optim.lr_scheduler import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = importlib.import_module("torch.optim.lr_scheduler")
