"""What `fit` trains: a network with its running average, and the way that it reads its text."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ravine import optim, ranks
from ravine.text import scoring
from ravine.text.network import Network
from ravine.text.recipe import Recipe
from ravine.text.streams import Split
from ravine.training import History

_AVERAGE_POWER = 15  # the average leans on about the last 1/15 of the run, however long that is


class Learner(nn.Module):
    """The network in training, the running `average` of its weights, and the `best` average."""

    average_every = 1
    state: Tensor | None = None  # carried from batch to batch
    position = 0

    def __init__(self, network: Network, split: Split, counts: np.ndarray, recipe: Recipe) -> None:
        super().__init__()
        self.split, self.recipe, self.best_loss = split, recipe, math.inf
        ranks.copy_from_first(list(network.parameters()))
        network.dropout = recipe.dropout
        self.network = network.train().requires_grad_(True)
        self.average = copy.deepcopy(network).requires_grad_(False)
        self.best = copy.deepcopy(self.average)
        self.device = network.output.tokens.weight.device
        self._weights = [param.detach() for param in network.parameters()]
        self._seen_once = torch.from_numpy(counts == 1)

    def arguments(self) -> dict[str, Any]:
        """For `fit`."""
        raise NotImplementedError

    def windows(self, starts: np.ndarray, length: int) -> Tensor:
        """Tokens seen once often read as unknown, so that unseen ones get their fair chance."""
        ids = torch.from_numpy(self.split.windows(starts, length).astype(np.int64))
        return ids.masked_fill_(self._seen_once[ids] & (torch.rand(ids.shape) < 0.5), 0).to(
            self.device
        )

    def validate(self) -> float:
        every = torch.from_numpy(self.split.validation)
        own = every[:, ranks.index() :: ranks.count()].to(self.device)
        nats = float(scoring.read(self.average.eval(), own)[0].sum()) if own.numel() else 0.0
        return sum(ranks.each(nats)[0]) / every[1:].numel()

    def keep_if_best(self, loss: float) -> bool:
        if better := loss < self.best_loss:
            self.best_loss = loss
            self.best.load_state_dict(self.average.state_dict())
        return better

    def get_extra_state(self) -> dict[str, Any]:
        return {"state": self.state, "position": self.position, "best_loss": self.best_loss}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def after_step(self, history: History) -> str:
        """A recurrent net can blow up and stay finite, so far worse than guessing is divergence."""
        if history.recent_loss(10) > 3 * max(history.loss[0], math.log(len(self._seen_once))):
            return "diverged"
        if history.steps % self.average_every == 0 or history.progress == 1:
            count = math.ceil(history.steps / self.average_every)
            share = (_AVERAGE_POWER + 1) / (_AVERAGE_POWER + count)
            torch._foreach_lerp_(list(self.average.parameters()), self._weights, share)
        return ""


class StreamLearner(Learner):
    """Parallel streams whose state is carried from batch to batch: truncated backpropagation."""

    average_every = 4
    _RESET = 0.05  # of the streams at each step, so that the model also learns to start cold

    def arguments(self) -> dict[str, Any]:
        options = {"forward": self.forward, "schedule": "warmup-decay", "clip": 1.0}
        return options | {"optimizer": self._optimizer()}

    def forward(self, _: None) -> Tensor:
        streams, length = self.recipe.batch_size, self.recipe.sequence_length
        own = np.arange(ranks.index(), max(streams, ranks.count()), ranks.count())
        starts = self.position + own * self.split.tokens // streams
        if self.state is not None and self.state.shape[2] != len(own):  # resumed on other ranks
            self.state = None
        ids = self.windows(starts, length + 1)
        hidden, last = self.network(
            ids[:-1], self.state if self.state is None else self.state.to(self.device)
        )
        self.state = last.detach() * (torch.rand(len(own), 1, device=self.device) > self._RESET)
        self.position += length
        return self.network.output.mean_cost(self.network.features(hidden), ids[1:])

    def _optimizer(self) -> torch.optim.Optimizer:
        recipe, network = self.recipe, self.network
        # A factor's rows scale the whole transition, so they get no extra rate, and do decay.
        tables = network.input_matrices(dense=False)
        factors, tables = tables[:-1], tables[-1:]
        outer = factors + [param for param in network.output.parameters() if param.ndim > 1]
        vectors = [param for param in network.parameters() if param.ndim == 1]
        hidden = [p for p in network.parameters() if p not in {*tables, *outer, *vectors}]
        groups: list[dict[str, Any]] = [
            {"params": hidden},
            {"params": outer, "lr": recipe.lr * (2 if network.projection else 1)},
            # A row that is looked up meets one input, not hundreds, so it must move further.
            {"params": tables, "lr": 4 * recipe.lr, "weight_decay": 0.0},
            {"params": vectors, "weight_decay": 0.0},
        ]
        options: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
        if recipe.optimizer == "muon":
            options |= {"ns_steps": 3, "betas": (0.9, 0.99)}
            for group in groups[1:]:
                group["use_muon"] = False
        return optim.create(recipe.optimizer, [g for g in groups if g["params"]], **options)


class WindowLearner(Learner):
    """Random windows whose first tokens only warm the state, for second-order optimizers.

    They evaluate a batch many times over, so no state can be carried.
    """

    _WARMING = 8

    def arguments(self) -> dict[str, Any]:
        recipe = self.recipe
        options = {"lr": recipe.lr}
        if recipe.optimizer == "hf":  # on batches this small, deeper solves only fit their noise
            options["max_cg_iterations"] = 1
        optimizer = optim.create(recipe.optimizer, self.network, **options)
        return {"forward": self.forward, "data": self.draw, "optimizer": optimizer} | {
            "batch_size": recipe.batch_size,
            "schedule": "linear",
        }

    def after_step(self, history: History) -> str:
        """Weights decay as under AdamW, which generalises better than a penalty in the loss."""
        torch._foreach_mul_(self._weights, 1 - history.lr[-1] * self.recipe.weight_decay)
        return super().after_step(history)

    def draw(self, count: int) -> Tensor:
        starts = torch.randint(self.split.tokens, (count,)).numpy()
        return self.windows(starts, self._WARMING + self.recipe.sequence_length + 1).t()

    def forward(self, batch: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """The hidden states that come back turn on structural damping."""
        ids = batch.t()
        hidden, _ = self.network(ids[:-1])
        costs, logits = self.network.costs(hidden[self._WARMING :], ids[self._WARMING + 1 :])
        return costs.mean(), logits, hidden
