"""`torch.optim.swa_utils` itself, importable under ravine's name."""

import importlib
import sys

from torch.optim.swa_utils import *  # noqa: F403 (for type checkers)

sys.modules[__name__] = importlib.import_module("torch.optim.swa_utils")
