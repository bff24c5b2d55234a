"""An output for every step of an input sequence."""

import os
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data

from ravine.reservoir import checks
from ravine.reservoir.core import Reservoir
from ravine.reservoir.estimator import Arrays, Estimator
from ravine.reservoir.learner import Learner


class ESNRegressor(RegressorMixin, Estimator):
    """An echo state network that maps a sequence (steps, features) to one of targets.

    Inputs and targets are standardised. The arguments up to `dtype` are `Reservoir`'s; those that
    are "auto" are chosen by trying small reservoirs on the first 2,048 rows.

    Args:
        feedback_scale: Above 0, the previous output is an input too: the target in training, and
            the model's own output in `predict`.
        ridge: The readout's penalty, or "auto" to cross-validate it. For "rls", "auto" is 1e-6.
        solver: "gram"; "qr" for noise-free data, with dtype="float64"; "rls" to learn online.
        forgetting: For "rls": a step that is k steps old has weight forgetting^k.
        washout: The steps at the start of each sequence that only warm the state.

    Attributes:
        reservoir_: The `Reservoir`, with the settings chosen.
        ridge_: The penalty used.
    """

    def __init__(
        self,
        units: int = 500,
        *,
        spectral_radius: Any = "auto",
        leak_rate: Any = "auto",
        connections: int = 10,
        topology: Any = "diagonals",
        input_scale: Any = "auto",
        input_connectivity: float = 1.0,
        bias: Any = "auto",
        feedback_scale: Any = "auto",
        noise: float = 0.0,
        dtype: Any = "float32",
        ridge: Any = "auto",
        solver: str = "gram",
        forgetting: float = 1.0,
        washout: Any = "auto",
        random_state: Any = None,
    ) -> None:
        self.units = units
        self.spectral_radius = spectral_radius
        self.leak_rate = leak_rate
        self.connections = connections
        self.topology = topology
        self.input_scale = input_scale
        self.input_connectivity = input_connectivity
        self.bias = bias
        self.feedback_scale = feedback_scale
        self.noise = noise
        self.dtype = dtype
        self.ridge = ridge
        self.solver = solver
        self.forgetting = forgetting
        self.washout = washout
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Learn from one sequence, or from a list of sequences and a list of their targets."""
        with self._all_or_nothing():
            self.learner_ = self._new_learner()
            xs, ys, self._flat = self._training_data(X, y, reset=True)
            self.learner_.learn(xs, ys, continues=False)
            self.learner_.solution()
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Learn from the next stretch of the last sequence, or from a list of new sequences.

        The first call fixes the scaling, given 16 rows. That aside, the result is `fit`'s.
        """
        first = not hasattr(self, "learner_")
        learner = self._new_learner() if first else self.learner_
        xs, ys, flat = self._training_data(X, y, reset=first)
        if not first and not learner.readout.parts:
            raise ValueError("this model was saved with resumable=False, so it cannot learn more")
        if not first and ys[0].shape[1] != learner.model.outputs:
            raise ValueError(f"y has {ys[0].shape[1]} columns, and had {learner.model.outputs}")
        learner.learn(xs, ys, continues=not checks.is_many(X))
        if first:
            self.learner_, self._flat = learner, flat
        return self

    def predict(self, X: Any, *, start: str = "auto") -> Any:
        """The targets for a sequence, or a list of them for a list. The model is not changed.

        `start` is "end" to go on from the end of the training data, or "rest" for a new sequence.
        "auto" is "end" if training saw one sequence and `X` does not open as that one did.
        """
        check_is_fitted(self)
        start = checks.choice("start", start, ("auto", "end", "rest"))
        many = checks.is_many(X)
        xs = self._sequences("X", X, many, False) if many else [validate_data(self, X, reset=False)]
        ys = [y[:, 0] if self._flat else y for y in self.learner_.predict(xs, start)]
        return ys if many else ys[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², over all the steps of all the sequences."""
        predicted = self.predict(X)
        if isinstance(predicted, list):
            y, predicted = np.concatenate(list(y)), np.concatenate(predicted)
        return float(r2_score(y, predicted, sample_weight=sample_weight))

    def save(self, path: str | os.PathLike[str], *, resumable: bool = True) -> None:
        """Write the model to one file, without pickle.

        A resumable file also holds the readout's sums, which `partial_fit` needs.
        """
        check_is_fitted(self)
        arrays, notes = self.learner_.to_stored(resumable and bool(self.learner_.readout.parts))
        self._write(path, arrays, notes | {"flat": self._flat})

    @property
    def reservoir_(self) -> Reservoir:
        return self.learner_.model.reservoir

    @property
    def ridge_(self) -> float:
        return float(self.learner_.solution().ridge)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "learner_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _new_learner(self) -> Learner:
        return Learner(self._settings(), self.ridge, self.solver, self.forgetting, self.washout)

    def _training_data(self, X: Any, y: Any, reset: bool) -> tuple[Any, Any, bool]:
        if checks.is_many(X) and y is not None:
            X, y = self._sequences("X", X, True, reset), list(y)
            return *checks.paired(X, y, many=True), np.ndim(y[0]) == 1
        X, y = validate_data(self, X, y, reset=reset, multi_output=True, y_numeric=True)
        return *checks.paired(X, y, many=False), y.ndim == 1

    def _restore(self, reservoir: Reservoir, arrays: Arrays, notes: dict[str, Any]) -> None:
        self.learner_ = self._new_learner().restore(reservoir, arrays, notes)
        self._flat = notes["flat"]
