"""Solve −Δu = 2π²·sin πx·sin πy on the unit square, with u = 0 on its sides."""

import matplotlib.pyplot as plt
import torch
from torch import nn, pi

import ravine

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)

net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
inside = torch.rand(500, 2, requires_grad=True)
sides = torch.cartesian_prod(torch.linspace(0, 1, 30), torch.tensor([0.0, 1.0]))
sides = torch.cat([sides, sides.flip(1)])


def exact(points):
    return (pi * points).sin().prod(1)


def slopes(values):
    return torch.autograd.grad(values.sum(), inside, create_graph=True)[0].unbind(1)


def closure():
    u_x, u_y = slopes(net(inside))
    laplacian = slopes(u_x)[0] + slopes(u_y)[1]
    return ravine.least_squares(laplacian + 2 * pi**2 * exact(inside), net(sides))


optimizer = ravine.optim.LevenbergMarquardt(net.parameters())
losses = [optimizer.step(closure) for _ in range(50)]

grid = torch.cartesian_prod(*[torch.linspace(0, 1, 101)] * 2)
error = net(grid).detach()[:, 0] - exact(grid)
print(f"relative error {error.norm() / exact(grid).norm():.1e}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
left.semilogy(losses)
left.set(xlabel="step", ylabel="loss")
image = error.view(101, 101).T.numpy()
figure.colorbar(right.imshow(image, origin="lower", extent=(0, 1, 0, 1)))
right.set(title="error", xlabel="x", ylabel="y")
figure.savefig("poisson.png")
print("drew poisson.png")
