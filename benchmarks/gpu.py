"""The recurrent Gauss-Newton product on a GPU, beside BackPACK's."""

import torch
from torch import nn

import ravine
from benchmarks._harness import Result, race
from benchmarks.curvature import Readout, backpack


def run(data):
    if not torch.cuda.is_available():
        raise FileNotFoundError("needs a GPU")
    for kind in nn.RNN, nn.GRU, nn.LSTM:
        model, loss_fn = Readout(kind(8, 128), 1).cuda(), nn.MSELoss()
        x, y = torch.randn(64, 100, 8).cuda(), torch.randn(6400, 1).cuda()
        G = ravine.curvature.GGN(ravine.Objective(model, loss_fn, [(x, y)]), model.parameters())
        v = torch.randn(G.shape[0]).cuda()
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN has no second derivative
            theirs = backpack(model, loss_fn, x, y, v)
        calls = {"ours": lambda G=G, v=v: G @ v, "theirs": theirs}
        times = race(
            {name: lambda f=f: (f(), torch.cuda.synchronize()) for name, f in calls.items()}
        )
        what = f"nn.{kind.__name__} 128 on {torch.cuda.get_device_name()}"
        yield Result(what, 1e3 * times["ours"], "ms", "backpack", 1e3 * times["theirs"])
