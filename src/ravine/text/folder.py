"""A model's folder.

    model.json              the architecture, the vocabulary and how the latest run was set up
    weights.safetensors     the weights with the best validation loss
    checkpoint.safetensors  the state of the latest run, which only `--resume` reads

Each file is replaced atomically. The vocabulary only ever grows at its end, and the weights say how
much of it they use, so the folder opens whichever write was the last to finish. Only rank 0 writes.
"""

import json
import os
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ravine import ranks, storage
from ravine.text.network import Architecture, Network
from ravine.text.vocabulary import LEVELS, Vocabulary

KIND, VERSION = "language model", 1


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.description = self.path / "model.json"
        self.weights = self.path / "weights.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"

    def holds_model(self) -> bool:
        if self.weights.exists() or self.checkpoint.exists():
            return True
        if self.description.exists():
            self.read()  # another program's file is refused; ours, with no weights, may go
        return False

    def describe(
        self, network: Network, vocabulary: Vocabulary, run: dict[str, Any], new_run: bool
    ) -> None:
        content = {"kind": KIND, "version": VERSION, "architecture": asdict(network.architecture)}
        content |= {"run": run, "level": vocabulary.level, "tokens": vocabulary.tokens}
        ranks.gather(None)  # every rank has looked at the folder
        if not ranks.index():
            self.path.mkdir(parents=True, exist_ok=True)
            if new_run:
                self.checkpoint.unlink(missing_ok=True)
            storage.write_atomically(self.description, json.dumps(content, indent=1).encode())
        ranks.gather(None)

    def save(self, network: Network, vocabulary: Vocabulary) -> None:
        if ranks.index():
            return
        arrays = {name: value.cpu().numpy() for name, value in network.state_dict().items()}
        settings = {"tokens": len(vocabulary), "digest": _digest(network.architecture, vocabulary)}
        storage.save(self.weights, f"{KIND}'s weights", VERSION, arrays, settings)

    def read(self) -> tuple[Architecture, Vocabulary, dict[str, Any]]:
        if not self.description.is_file():
            raise ValueError(f"{self.path} holds no model: it has no {self.description.name}")
        try:
            content = dict(json.loads(self.description.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.description} is damaged: {error}") from None
        storage.check_format(self.description, content, KIND, VERSION)
        try:
            vocabulary = LEVELS[content["level"]](content["tokens"])
            return Architecture(**content["architecture"]), vocabulary, dict(content["run"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self.description} is damaged: {error!r}") from None

    def load(self) -> tuple[Network, Vocabulary]:
        architecture, vocabulary, _ = self.read()
        if not self.weights.exists():
            raise ValueError(f"{self.path} holds no weights yet: its training has not saved any")
        arrays, settings, _ = storage.load(self.weights, f"{KIND}'s weights", VERSION)
        vocabulary = type(vocabulary)(vocabulary.tokens[: settings["tokens"]])
        if settings["digest"] != _digest(architecture, vocabulary):
            raise ValueError(f"{self.description} was edited, or belongs to other weights")
        with torch.random.fork_rng([]):
            network = Network(architecture, len(vocabulary))
        network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
        return network.eval().requires_grad_(False), vocabulary


def _digest(architecture: Architecture, vocabulary: Vocabulary) -> int:
    content = asdict(architecture), vocabulary.level, vocabulary.tokens
    return zlib.crc32(json.dumps(content).encode())
