"""What the three estimators share: the reservoir's arguments, and one way to save and load."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from ravine import storage
from ravine.reservoir import checks, sparse, topologies
from ravine.reservoir.core import Reservoir

FORMAT_VERSION = 1
MAX_UNITS = 16_000  # a matrix of the readout's sums then takes 2 GB
RESERVOIR_ARGUMENTS = tuple(inspect.signature(Reservoir).parameters)

Arrays = dict[str, np.ndarray]


class Estimator(BaseEstimator):
    """Subclasses give `reservoir_`, `_to_stored` and `_restore`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, without pickle."""
        check_is_fitted(self)
        self._write(path, *self._to_stored())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        arrays, stored, _ = storage.load(path, cls._kind(), FORMAT_VERSION)
        parameters = stored["parameters"]
        if given := _part(arrays, "topology."):
            parameters["topology"] = sparse.Sparse(**given).to_scipy()
        model = cls(**parameters)
        model.n_features_in_ = stored["features"]
        if stored["names"] is not None:
            model.feature_names_in_ = np.array(stored["names"], object)
        reservoir = Reservoir.from_stored(_part(arrays, "reservoir."), stored["reservoir"])
        model._restore(reservoir, arrays, stored["notes"])
        return model

    def _write(self, path: str | os.PathLike[str], arrays: Arrays, notes: dict[str, Any]) -> None:
        weights, settings = self.reservoir_.to_stored()
        arrays = arrays | {f"reservoir.{name}": array for name, array in weights.items()}
        parameters = self.get_params()
        if not isinstance(parameters["topology"], str):
            given = topologies.given(parameters.pop("topology"))._asdict()
            arrays |= {f"topology.{name}": array for name, array in given.items()}
        parameters |= {name: settings[name] for name in ("dtype", "random_state")}
        stored = {
            "parameters": {name: np.asarray(value).tolist() for name, value in parameters.items()},
            "reservoir": settings,
            "features": self.n_features_in_,
            "names": np.asarray(getattr(self, "feature_names_in_", None)).tolist(),
            "notes": notes,
        }
        storage.save(path, self._kind(), FORMAT_VERSION, arrays, stored)

    @classmethod
    def _kind(cls) -> str:
        """The name of ravine's own class, also for a user's subclass of it."""
        return next(base.__name__ for base in cls.__mro__ if Estimator in base.__bases__)

    def _settings(self) -> dict[str, Any]:
        """The arguments for `Reservoir`, some perhaps still "auto"."""
        settings = {
            name: getattr(self, name) for name in RESERVOIR_ARGUMENTS if hasattr(self, name)
        }
        settings["random_state"] = checks.seed(settings["random_state"])
        # Refuse a bad one now: the small reservoirs of a search would not meet them all.
        given = {name: value for name, value in settings.items() if not checks.is_auto(value)}
        if (units := Reservoir(**given).units) > MAX_UNITS:
            raise ValueError(f"units must be at most {MAX_UNITS:,} to fit a readout, not {units:,}")
        return settings | {"units": units}

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A fit that fails leaves the model as it was."""
        before = dict(vars(self))
        try:
            yield
        except BaseException:
            self.__dict__ = before
            raise

    def _sequences(
        self, name: str, values: Any, many: bool, reset: bool, named: bool = True
    ) -> list[np.ndarray]:
        """A list of sequences, checked against the channels, and their names, seen in `fit`."""
        values = list(values) if many else [values]
        xs = checks.sequences(name, values) if many else [checks.sequence(name, values[0])]
        if empty := [index for index, x in enumerate(xs) if not x.size]:
            raise ValueError(f"{name}[{empty[0]}] is empty" if many else f"{name} is empty")
        if not reset and xs[0].shape[1] != (known := self._channels()):
            raise ValueError(f"{name} has {xs[0].shape[1]} channels, and the model has {known}")
        frames = [each for each in values if hasattr(each, "columns")]
        for index, each in enumerate((frames or xs[:1]) if named else []):
            validate_data(self, each, reset=reset and not index, skip_check_array=True)
        return xs

    def _channels(self) -> int:
        return self.n_features_in_

    def _to_stored(self) -> tuple[Arrays, dict[str, Any]]:
        raise NotImplementedError

    def _restore(self, reservoir: Reservoir, arrays: Arrays, notes: dict[str, Any]) -> None:
        raise NotImplementedError


def _part(arrays: Arrays, prefix: str) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
