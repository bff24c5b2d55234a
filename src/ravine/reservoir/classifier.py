"""One label for each sequence, of any length."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from ravine.reservoir import checks, pooling
from ravine.reservoir.core import Reservoir
from ravine.reservoir.driven import Driven
from ravine.reservoir.estimator import Arrays, Estimator
from ravine.reservoir.leave_one_out import best_ridge, inner_products
from ravine.reservoir.pooling import POOLINGS
from ravine.reservoir.readouts import MAX_FEATURES, Ridge
from ravine.reservoir.search import Search, smaller
from ravine.reservoir.streaming import Scaling

DEFAULTS = {"input_scale": 1.0, "leak_rate": "mixed", "pooling": tuple(POOLINGS)}
SLOWEST_LEAK = 0.05
CLEARLY = 0.96  # the share of the error to which a change must cut it
TRIAL_UNITS, TRIAL_SEQUENCES = 300, 500
BATCH = 1500  # sequences whose features are in memory at once

Sequences = list[np.ndarray]


class ESNClassifier(ClassifierMixin, Estimator):
    """An echo state network that labels whole sequences, from summaries of their states.

    `X` is a list of sequences, each (steps,) or (steps, channels), or a 3-D array. In a 2-D array
    each row is a sequence of one channel. The channels are standardised. The arguments up to
    `dtype` are `Reservoir`'s. Whatever is "auto" is chosen by leave-one-out validation.

    Args:
        pooling: The summaries that the readout sees: any of "mean", "thirds" (the mean of each
            third of the sequence), "spread", "peak" and "last".
        ridge: The readout's penalty.

    Attributes:
        reservoir_: The `Reservoir`, with the settings chosen.
        classes_: The labels, in the order of `predict_proba`'s columns.
        pooling_, ridge_: The values used.
    """

    def __init__(
        self,
        units: int = 500,
        *,
        spectral_radius: float | None = 0.9,
        leak_rate: Any = "auto",
        connections: int = 10,
        topology: Any = "diagonals",
        input_scale: Any = "auto",
        input_connectivity: float = 1.0,
        bias: float = 0.5,
        noise: float = 0.0,
        dtype: Any = "float32",
        pooling: Any = "auto",
        ridge: Any = "auto",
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
        self.noise = noise
        self.dtype = dtype
        self.pooling = pooling
        self.ridge = ridge
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        given = self._settings() | {"pooling": _pooling(self.pooling)}
        ridge = None if checks.is_auto(self.ridge) else checks.number("ridge", self.ridge)
        with self._all_or_nothing():
            xs, labels = self._training_data(X, y)
            order = np.random.default_rng(0).permutation(len(xs))  # data often come sorted by class
            xs, labels, scaling = [xs[i] for i in order], labels[order], Scaling.of(xs)
            first = slice(TRIAL_SEQUENCES)
            settings = _choose(given, scaling, xs[first], self._one_hot(labels[first]), ridge)
            self._model, self.pooling_ = _driven(settings, scaling), settings["pooling"]
            self._fit_readout(xs, labels, ridge)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The logits (sequences, classes); with two classes, the second's lead over the first."""
        logits = self._logits(X)
        return logits[:, 1] - logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities, calibrated on training sequences that were left out of the fit."""
        return softmax(self._logits(X), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        best = self._logits(X).argmax(axis=1)
        return self.classes_[best]

    @property
    def reservoir_(self) -> Reservoir:
        return self._model.reservoir

    def _training_data(self, X: Any, y: Any) -> tuple[Sequences, np.ndarray]:
        self._from_table = not checks.is_many(X)
        if self._from_table:
            X, y = validate_data(self, X, y)
        xs = list(X[:, :, None]) if self._from_table else self._sequences("X", X, True, reset=True)
        check_classification_targets(y := column_or_1d(y, warn=True))
        if len(y) != len(xs):
            raise ValueError(f"X holds {len(xs)} sequences and y holds {len(y)} labels")
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y holds only one class, {self.classes_.tolist()[0]!r}")
        return xs, labels

    def _new_data(self, X: Any) -> Sequences:
        channels = len(self._model.x.mean)
        if not checks.is_many(X):
            if self._from_table:
                return list(validate_data(self, X, reset=False)[:, :, None])
            if channels > 1 or np.ndim(X) != 2:
                raise ValueError("X must be a list of sequences: pass a single one as [x]")
            X = np.asarray(X)
        return self._sequences("X", X, True, reset=False, named=not self._from_table)

    def _channels(self) -> int:
        return len(self._model.x.mean)

    def _one_hot(self, labels: np.ndarray) -> np.ndarray:
        return (labels[:, None] == np.arange(len(self.classes_))).astype(np.float64)

    def _features(self, xs: Sequences, training: bool = False) -> Iterator[np.ndarray]:
        for start in range(0, len(xs), BATCH):
            found = pooling.summaries(self._model, xs[start : start + BATCH], training)
            yield pooling.joined(found, self.pooling_)

    def _fit_readout(self, xs: Sequences, labels: np.ndarray, ridge: float | None) -> None:
        """Solve in the space of the sequences where they are few, and stream them otherwise."""
        width = self.reservoir_.units * sum(POOLINGS[name] for name in self.pooling_)
        if len(xs) <= max(BATCH, width // 2):
            features, targets = np.vstack(list(self._features(xs, True))), self._one_hot(labels)
            found = best_ridge(inner_products(features), targets, ridge)
            weights, self.ridge_, scores = found.weights(features, targets), *found[1:3]
        elif width > MAX_FEATURES:
            raise ValueError(f"units and pooling make {width:,} features; at most {MAX_FEATURES:,}")
        else:
            weights, self.ridge_, scores = self._stream(xs, labels, ridge)
        self._weights = weights * _sharpness(scores, labels[: len(scores)])

    def _stream(self, xs: Sequences, labels: np.ndarray, ridge: float | None) -> tuple[Any, ...]:
        """The weights, the ridge, and scores of the first few sequences by a fit without them."""
        readout, few = Ridge("auto" if ridge is None else ridge), TRIAL_SEQUENCES
        for batch, features in enumerate(self._features(xs[few:], True)):
            readout.partial_fit(features, self._one_hot(labels[few + batch * BATCH :][:BATCH]))
        (features,) = self._features(xs[:few], True)
        scores = readout.predict(features)
        readout.ridge = readout.ridge_
        readout.partial_fit(features, self._one_hot(labels[:few]))
        return readout.weights, readout.ridge_, scores

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        batches = self._features(self._new_data(X))
        return np.vstack([each @ self._weights[:-1] + self._weights[-1] for each in batches])

    def _to_stored(self) -> tuple[Arrays, dict[str, Any]]:
        classes = [each.item() if isinstance(each, np.generic) else each for each in self.classes_]
        notes: dict[str, Any] = {"classes": classes, "class_type": self.classes_.dtype.str}
        notes |= {"pooling": self.pooling_, "ridge": self.ridge_, "from_table": self._from_table}
        return self._model.to_arrays() | {"weights": self._weights}, notes

    def _restore(self, reservoir: Reservoir, arrays: Arrays, notes: dict[str, Any]) -> None:
        self._model, self._weights = Driven.from_arrays(reservoir, arrays), arrays["weights"]
        self.classes_ = np.array(notes["classes"], notes["class_type"])
        self.pooling_, self.ridge_ = tuple(notes["pooling"]), notes["ridge"]
        self._from_table = notes["from_table"]


def _pooling(value: Any) -> Any:
    if checks.is_auto(value):
        return value
    names = value if isinstance(value, list | tuple) and value else [value]
    return tuple(checks.choice("pooling", name, POOLINGS) for name in names)


def _driven(settings: dict[str, Any], scaling: Scaling) -> Driven:
    settings = {name: value for name, value in settings.items() if name != "pooling"}
    if isinstance(settings["leak_rate"], str):  # slow and fast units, for patterns of any length
        settings["leak_rate"] = np.geomspace(1, SLOWEST_LEAK, settings["units"])
    return Driven(Reservoir(**settings), scaling, Scaling(np.zeros(0), np.ones(0)))


def _choose(
    given: dict[str, Any], scaling: Scaling, xs: Sequences, targets: np.ndarray, ridge: Any
) -> dict[str, Any]:
    """`given`, with a value for each "auto": first the reservoir, then which summaries to drop."""
    products: dict[str, dict[str, np.ndarray]] = {}

    def error(settings: dict[str, Any]) -> float:
        if (key := repr([settings["input_scale"], settings["leak_rate"]])) not in products:
            found = pooling.summaries(_driven(smaller(settings, TRIAL_UNITS), scaling), xs)
            products[key] = {name: inner_products(each) for name, each in found.items()}
        total: Any = sum(products[key][name] for name in settings["pooling"])
        return best_ridge(total, targets, ridge).error

    search = Search(given, DEFAULTS, xs[0].shape[1], error)
    search.attempt({"leak_rate": 1.0}, CLEARLY)
    search.climb("input_scale", (0.1, 0.3, 1.0, 2.5), CLEARLY)
    for unwanted in ("last", "thirds", "peak", "spread"):
        kept = tuple(name for name in search.chosen.get("pooling", ()) if name != unwanted)
        search.attempt({"pooling": kept}, CLEARLY)
    return search.best


def _sharpness(scores: np.ndarray, labels: np.ndarray) -> float:
    """The factor that best turns held-out scores into logits.

    As in Platt's scaling the labels are softened, so that a perfect record is not certainty.
    """
    doubt, rows = 1 / (len(labels) + 2), np.arange(len(labels))

    def loss(log_factor: float) -> float:
        logs = log_softmax(np.exp(log_factor) * scores, axis=1)
        return -(1 - doubt) * logs[rows, labels].mean() - doubt * logs.mean()

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 5), method="bounded").x))
