"""Find an oscillator's friction c and stiffness k, in u″ + cu′ + ku = 0, from noisy readings."""

import matplotlib.pyplot as plt
import torch
from torch import nn

import ravine

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


def motion(t):
    return (-0.5 * t).exp() * (3 * t).cos()  # c = 1 and k = 9.25


times = torch.linspace(0, 2, 20)[:, None]
readings = motion(times) + 0.01 * torch.randn_like(times)
t = torch.linspace(0, 4, 200)[:, None].requires_grad_()  # the equation holds past the readings too

net = nn.Sequential(nn.Linear(1, 20), nn.Tanh(), nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1))
friction, stiffness = nn.Parameter(torch.tensor(0.0)), nn.Parameter(torch.tensor(1.0))


def rate(values):
    return torch.autograd.grad(values.sum(), t, create_graph=True)[0]


def closure():
    u = net(t)
    speed = rate(u)
    equation = rate(speed) + friction * speed + stiffness * u
    return ravine.least_squares(equation, net(times) - readings, weights=[1, 10])


optimizer = ravine.optim.LevenbergMarquardt([*net.parameters(), friction, stiffness])
for _ in range(60):
    optimizer.step(closure)
print(f"friction {friction.item():.3f} (truly 1), stiffness {stiffness.item():.3f} (truly 9.25)")

figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
with torch.no_grad():
    axes.plot(t.detach(), motion(t), color="lightgray", linewidth=5, label="truth")
    axes.plot(t.detach(), net(t), label="network")
axes.plot(times, readings, ".", label="readings")
axes.set(xlabel="t", ylabel="u")
axes.legend()
figure.savefig("inverse.png")
print("drew inverse.png")
