"""Three equations with known solutions, each as a physics-informed network in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import ravine
from benchmarks.curvature import perceptron

DOUBLE = torch.float64
VISCOSITY = 0.01 / math.pi


@dataclass
class Equation:
    net: nn.Module
    residual: Callable[[Tensor, Tensor], Tensor]  # from the net's values and their points
    solution: Callable[[Tensor], Tensor]
    inside: Tensor
    edge: Tensor
    left: float = 0.0  # the domain is [left, 1] × [0, 1]

    def __post_init__(self) -> None:
        self.net.double()
        self.inside.requires_grad_()
        self.known = self.solution(self.edge)

    def closure(self) -> tuple:
        interior = self.residual(self.net(self.inside)[:, 0], self.inside)
        return ravine.least_squares(interior, self.net(self.edge)[:, 0] - self.known)

    @torch.no_grad()
    def error(self) -> float:
        """Relative L2 error on a grid, whose points are not those of training."""
        axes = (torch.linspace(a, 1, n, dtype=DOUBLE) for a, n in ((self.left, 256), (0, 100)))
        exact = self.solution(grid := torch.cartesian_prod(*axes))
        return float((self.net(grid)[:, 0] - exact).norm() / exact.norm())


def slopes(values: Tensor, points: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0].unbind(1)


def edges(count: int, sides: int) -> Tensor:
    """Points on the unit square's left, right, bottom and top sides."""
    along, side = torch.rand(count, dtype=DOUBLE), torch.arange(count) % sides
    fixed = (side % 2).double()
    return torch.stack([fixed.where(side < 2, along), along.where(side < 2, fixed)], 1)


def poisson() -> Equation:
    def solution(p: Tensor) -> Tensor:
        return (math.pi * p).sin().prod(1)

    def residual(u: Tensor, p: Tensor) -> Tensor:
        u_x, u_y = slopes(u, p)
        return slopes(u_x, p)[0] + slopes(u_y, p)[1] + 2 * math.pi**2 * solution(p.detach())

    net = perceptron(2, 32, 32, 1)
    return Equation(net, residual, solution, torch.rand(500, 2, dtype=DOUBLE), edges(120, 4))


def heat() -> Equation:
    def solution(p: Tensor) -> Tensor:
        return (math.pi * p[:, 0]).sin() * (-(math.pi**2) / 4 * p[:, 1]).exp()

    def residual(u: Tensor, p: Tensor) -> Tensor:
        u_x, u_t = slopes(u, p)
        return u_t - slopes(u_x, p)[0] / 4

    net = perceptron(2, 32, 32, 1)
    return Equation(net, residual, solution, torch.rand(500, 2, dtype=DOUBLE), edges(120, 3))


def burgers(points: int = 2500, crowded: bool = True) -> Equation:
    def solution(p: Tensor) -> Tensor:
        """By the Cole-Hopf transformation and Gauss-Hermite quadrature."""
        nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(200))
        y = math.pi * (p[:, :1] - 2 * (VISCOSITY * p[:, 1:]).sqrt() * nodes)
        shares = torch.softmax(weights.log() - y.cos() / (2 * math.pi * VISCOSITY), 1)
        return -(shares * y.sin()).sum(1)

    def residual(u: Tensor, p: Tensor) -> Tensor:
        u_x, u_t = slopes(u, p)
        return u_t + u * u_x - VISCOSITY * slopes(u_x, p)[0]

    net, stretch = perceptron(2, 20, 20, 20, 1), torch.tensor([2.0, 1.0])
    inside, edge = torch.rand(points, 2, dtype=DOUBLE), edges(300, 3)
    inside, edge = (each * stretch + 1 - stretch for each in (inside, edge))
    if crowded:
        inside[: points // 5, 0] *= 0.05  # a fifth of the points lie where the shock forms
    return Equation(net, residual, solution, inside, edge, left=-1.0)
