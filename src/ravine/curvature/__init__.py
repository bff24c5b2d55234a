"""Objectives, curvature operators, conjugate gradient and preconditioners."""

from ravine.curvature.cg import Solution, conjugate_gradient
from ravine.curvature.closures import least_squares
from ravine.curvature.objective import Objective
from ravine.curvature.operators import GGN, Curvature, Hessian

__all__ = [
    "GGN",
    "Curvature",
    "Hessian",
    "Objective",
    "Solution",
    "conjugate_gradient",
    "least_squares",
]
