"""Predict a table's last column from the others: python examples/regression.py [TABLE].

Without a file it takes the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004), which
comes with scikit-learn. NASA's airfoil self-noise table, at the UCI repository, suits it better.
"""

import sys

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_diabetes
from torch import nn

import ravine
from ravine.tables import read_table

torch.manual_seed(0)
frame = read_table(sys.argv[1]).frame if sys.argv[1:] else load_diabetes(as_frame=True).frame
frame = frame.select_dtypes("number").dropna()
table = torch.tensor(frame.to_numpy(float))[torch.randperm(len(frame))]
held_out = len(table) // 5
mean, spread = table[held_out:].mean(0), table[held_out:].std(0).clamp_min(1e-12)
x, y = ((table - mean) / spread).tensor_split([-1], 1)

net = nn.Sequential(
    nn.Linear(x.shape[1], 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1)
).double()
# Left alone, a direct solve fits the noise too. Decay in step with the noise holds it back.
optimizer = ravine.optim.LevenbergMarquardt(net.parameters())
for _ in range(60):
    loss = optimizer.step(lambda: ravine.least_squares(net(x[held_out:]) - y[held_out:]))
    optimizer.param_groups[0]["weight_decay"] = 60 * float(loss) / len(x)

truth = table[:held_out, -1]
predicted = net(x[:held_out]).detach()[:, 0] * spread[-1] + mean[-1]
print(f"R² on held-out rows: {1 - (predicted - truth).square().mean() / truth.var():.3f}")

figure, axes = plt.subplots(figsize=(4.5, 4.2), layout="constrained")
axes.axline((mean[-1].item(),) * 2, slope=1, color="lightgray")
axes.plot(truth, predicted, ".")
axes.set(xlabel="measured", ylabel="predicted", title="held-out rows")
figure.savefig("regression.png")
print("drew regression.png")
