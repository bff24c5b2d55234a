"""Ridge regression on few independent rows, with each row's prediction had it been left out."""

from typing import NamedTuple

import numpy as np

STRENGTHS = np.logspace(1, -7, 17)  # relative to a row's mean squared length


class LeftOut(NamedTuple):
    error: float
    ridge: float
    predictions: np.ndarray
    dual: np.ndarray

    def weights(self, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """(features + 1, outputs), with the intercept last."""
        centre = features.mean(axis=0)
        slopes = (features - centre).T @ self.dual
        return np.vstack([slopes, targets.mean(axis=0) - centre @ slopes])


def inner_products(features: np.ndarray) -> np.ndarray:
    centred = features - features.mean(axis=0)
    return centred @ centred.T


def best_ridge(products: np.ndarray, targets: np.ndarray, ridge: float | None) -> LeftOut:
    """Try every strength, or the given one, on one eigendecomposition of the `inner_products`."""
    size = float(products.diagonal().mean()) or 1.0
    # The constant vector is given an eigenvalue of its own and then dropped: it is the intercept's.
    values, vectors = np.linalg.eigh(products - size)
    values, vectors = np.maximum(values[1:], 0), vectors[:, 1:]
    rotated, squares = vectors.T @ targets, vectors**2

    def left_out(strength: float) -> LeftOut:
        inverse = 1 / (values + strength)
        dual = vectors @ (inverse[:, None] * rotated)
        residuals = dual / (squares @ inverse)[:, None]
        return LeftOut(float(np.square(residuals).mean()), strength, targets - residuals, dual)

    strengths = size * STRENGTHS if ridge is None else [max(ridge, 1e-12 * size)]
    return min(map(left_out, strengths), key=lambda each: each.error)
