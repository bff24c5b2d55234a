"""The global random generators: seeding them for a while, and saving their place."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ravine import ranks


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed torch, and afterwards let the caller's stream go on where it was. None does nothing.

    Ranks after the first get streams of their own, so that they draw different data and dropout.
    """
    if ranks.index():
        seed = (int(torch.randint(2**62, ())) if seed is None else seed) + 2**20 * ranks.index()
    if seed is None:
        yield
        return
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        yield


class Randomness:
    """The global generators of torch, NumPy and Python."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._module = None if device.type == "cpu" else torch.get_device_module(device)

    def state_dict(self) -> dict[str, Any]:
        numpy = np.random.get_state()  # noqa: NPY002
        state = {"torch": torch.get_rng_state(), "numpy": numpy, "python": random.getstate()}
        if self._module:
            state[self.device.type] = self._module.get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        np.random.set_state(state["numpy"])  # noqa: NPY002
        random.setstate(state["python"])
        if self._module and self.device.type in state:
            self._module.set_rng_state(state[self.device.type], self.device)
