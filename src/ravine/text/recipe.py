"""Sizes and settings that follow from the corpus and the budget.

Nothing here is timed, so the same command always builds the same model.
"""

import math
from dataclasses import dataclass
from typing import Any

from ravine import optim, ranks
from ravine.text.network import Architecture
from ravine.text.softmax import HEAD
from ravine.training.budget import Budget

SECOND_ORDER = ("hf", "lm", "lbfgs", "cg", "newton", "diagonal-newton")

_RATES = {"muon": 0.03, "sgd": 4.0, "momentum": 1.0, "nesterov": 1.0, "adagrad": 0.05}
_RATES |= {"adadelta": 1.0, "rmsprop": 0.002, "adamax": 0.01, "diagonal-newton": 0.05, "hf": 0.7}
_ADAM_RATE = 0.006
_TOUCHY = {"rnn": 0.25, "mrnn": 0.5, "mlstm": 0.7}  # their states blow up at an LSTM's rate
_DECAYS = {"muon": 1, "adamw": 1, "hf": 0.5}
_SHORTEST_MEMORY = 150  # steps

_MOST_STATE = 200_000_000  # batch × length × units, each of which takes about 50 bytes

_FIXED_COST = 130_000  # of a token, whatever the model, in weights
_WORK_A_SECOND = 14e9  # weights × tokens that one thread trains on, roughly
_TOKENS_A_WEIGHT = 12  # the ratio that gives the lowest loss for a given amount of work
_WEIGHTS_A_TOKEN = 1.0  # of the corpus, beyond which a larger model only overfits


@dataclass(frozen=True)
class Recipe:
    optimizer: str
    lr: float
    weight_decay: float
    dropout: float
    batch_size: int
    sequence_length: int
    validate_every: int

    def __post_init__(self) -> None:
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        for name in ("lr", "batch_size", "sequence_length"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")


@dataclass(frozen=True)
class Job:
    """What a run has to work with."""

    corpus: int  # tokens
    vocabulary: int
    budget: Budget
    optimizer: str
    threads: int  # of all ranks

    def __post_init__(self) -> None:
        if self.optimizer not in optim.NAMES:
            names = ", ".join(optim.NAMES)
            raise ValueError(f"unknown optimizer {self.optimizer!r}; choose from {names}")

    def architecture(
        self,
        model: str | None = None,
        size: int | None = None,
        layers: int = 1,
        factors: int | None = None,
    ) -> Architecture:
        model = model or ("mrnn" if self.optimizer == "hf" else "lstm")

        def of_size(units: int) -> Architecture:
            count = units if factors is None and model in ("mrnn", "mlstm") else factors
            width = units if self.vocabulary > HEAD else None
            return Architecture(model, units, layers, count, width)

        if size is not None:
            return of_size(size)
        candidates = map(of_size, range(48, 2049, 48))  # whole tiles of the matrix kernel
        return min(candidates, key=self._misfit)

    def recipe(self, architecture: Architecture, given: dict[str, Any]) -> Recipe:
        batch, length = self._batch(architecture.work())
        batch, length = given.get("batch_size", batch), given.get("sequence_length", length)
        per_step = max(1, batch * length)
        if (values := per_step * architecture.size * architecture.layers) > _MOST_STATE:
            raise ValueError(f"a step would hold {values:,} states; the limit is {_MOST_STATE:,}")
        steps = self.budget.steps or self._tokens(architecture) / per_step
        epochs = steps * per_step / self.corpus
        lr = given.get("lr", self._rate(architecture, steps))
        chosen = {
            "lr": lr,
            "weight_decay": self._weight_decay(lr, steps, epochs),
            "dropout": self._dropout(epochs),
            "batch_size": batch,
            "sequence_length": length,
            "validate_every": max(1, int(min(steps / 8, max(100, 2 * self.corpus / per_step)))),
        }
        return Recipe(self.optimizer, **chosen | given)

    def _misfit(self, architecture: Architecture) -> float:
        """How far a model is from the size that suits the budget and the corpus."""
        best = min(self._tokens(architecture) / _TOKENS_A_WEIGHT, _WEIGHTS_A_TOKEN * self.corpus)
        return abs(math.log(architecture.work() / best))

    def _tokens(self, architecture: Architecture) -> float:
        """That the budget pays for."""
        if self.budget.steps:
            return self.budget.steps * math.prod(self._batch(architecture.work()))
        rate = self.threads * _WORK_A_SECOND / (3 if self.optimizer in SECOND_ORDER else 1)
        return (self.budget.seconds or 0) * rate / (architecture.cost() + _FIXED_COST)

    def _batch(self, work: int) -> tuple[int, int]:
        if self.optimizer in SECOND_ORDER:
            return 32, 64
        batch, length = (32, 32) if work < 200_000 else (48, 32) if work < 500_000 else (64, 32)
        batch = max(batch, 16 * ranks.count())
        return min(batch, max(1, self.corpus // (4 * length))), length

    def _rate(self, architecture: Architecture, steps: float) -> float:
        if self.optimizer in SECOND_ORDER:
            return _RATES.get(self.optimizer, 1.0)
        # The rates are for 192 units and 650 steps. Wider and longer runs want less.
        scale = min(1, (192 / architecture.size) ** 0.5) * min(1, (650 / steps) ** 0.2)
        scale *= _TOUCHY.get(architecture.model, 1) * (0.4 if architecture.embedding else 1)
        return _RATES.get(self.optimizer, _ADAM_RATE) * scale

    def _weight_decay(self, lr: float, steps: float, epochs: float) -> float:
        """Decay makes weights forget in 1 / (lr · decay) steps: half the run, or one epoch."""
        memory = max(_SHORTEST_MEMORY, steps / max(2, epochs))
        return _DECAYS.get(self.optimizer, 0) / (lr * memory) if lr > 0 else 0.0

    def _dropout(self, epochs: float) -> float:
        return round(min(0.5, max(0.0, 0.15 * math.log(epochs / 2))), 2)
