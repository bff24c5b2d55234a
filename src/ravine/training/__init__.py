"""The one training loop: batches, schedules, budgets and checkpoints."""

from ravine.training.fitting import fit
from ravine.training.history import History, Interrupted, Validation
from ravine.training.schedules import SCHEDULES

__all__ = ["SCHEDULES", "History", "Interrupted", "Validation", "fit"]
