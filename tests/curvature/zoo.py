"""Small float64 models of every kind that breaks curvature code, each as (params, closure)."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

import ravine

MODELS = {}


def model(build):
    def seeded():
        torch.manual_seed(0)
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            modules, closure = build()
        finally:
            torch.set_default_dtype(default)
        return list(nn.ModuleList(modules).parameters()), closure

    MODELS[build.__name__] = seeded
    return seeded


def supervised(forward, loss_fn, y):
    def closure():
        outputs = forward()
        return loss_fn(outputs, y), outputs

    return closure


def perceptron(*sizes, activation=nn.Tanh):
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class Cube(torch.autograd.Function):
    """An operation whose backward pass autograd cannot follow."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


@model
def regression():
    net, x = perceptron(3, 6, 5, 2), torch.randn(12, 3)
    return [net], supervised(lambda: net(x), F.mse_loss, x[:, :2].sin())


@model
def classifier():
    net, x = perceptron(3, 8, 4, activation=nn.ReLU), torch.randn(12, 3)
    y = torch.tensor([0, 1, 2, 3, -100, 1] * 2)
    loss_fn = nn.CrossEntropyLoss(torch.rand(4) + 0.1)
    return [net], supervised(lambda: net(x), loss_fn, y)


@model
def smoothed_labels():
    net, x, y = (
        perceptron(3, 5, 4, activation=nn.GELU),
        torch.randn(5, 3, 3),
        torch.randint(4, (4, 3)),
    )

    def loss_fn(logits, y):
        return F.cross_entropy(logits[1:].transpose(1, 2), y, label_smoothing=0.05)

    return [net], supervised(lambda: net(x), loss_fn, y)


@model
def autoencoder():
    net, x = perceptron(4, 5, 3, 4, activation=nn.Sigmoid), torch.rand(6, 4).round()
    return [net], supervised(lambda: net(x), F.binary_cross_entropy_with_logits, x)


@model
def custom_loss():
    net, x = perceptron(3, 6, 2), torch.randn(12, 3)

    def loss_fn(outputs, y):
        return (outputs - y).cosh().mean() - 1 + outputs.sum(1).square().mean() / 100

    return [net], supervised(lambda: net(x), loss_fn, x[:, :2])


def recurrent(layer):
    head, x = nn.Linear(4, 1), torch.randn(6, 5, 2)
    return [layer, head], supervised(lambda: head(layer(x)[0][-1]), F.mse_loss, x[1, :, :1])


@model
def lstm():
    return recurrent(nn.LSTM(2, 4))


@model
def gru():
    return recurrent(nn.GRU(2, 2, num_layers=2, bidirectional=True))


@model
def packed():
    layer, head, x = nn.LSTM(2, 3), nn.Linear(3, 1), torch.randn(5, 4, 2)
    sequences = nn.utils.rnn.pack_padded_sequence(x, [3, 5, 2, 3], enforce_sorted=False)
    closure = supervised(lambda: head(layer(sequences)[1][0][0]), F.mse_loss, x[0, :, :1])
    return [layer, head], closure


@model
def mrnn():
    layer, head, ids = ravine.nn.MRNN(3, 4), nn.Linear(4, 3), torch.randint(3, (6, 4))
    closure = supervised(lambda: head(layer(ids)[0]).flatten(0, 1), F.cross_entropy, ids.flatten())
    return [layer, head], closure


@model
def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True).eval()
    x = torch.randn(3, 4, 4)
    return [layer], supervised(lambda: layer(x), F.mse_loss, x.flip(2))


@model
def convolutions():
    net = nn.Sequential(
        nn.Conv2d(2, 2, 3, stride=2, padding=1),
        nn.Tanh(),
        nn.ConvTranspose2d(2, 2, 2, stride=2),
        nn.Conv2d(2, 2, 2, groups=2),
        nn.MaxPool2d(2),
        nn.Flatten(2),
        nn.Conv1d(2, 1, 2, dilation=2),
    )
    x = torch.randn(4, 2, 6, 6)
    return [net], supervised(lambda: net(x), F.mse_loss, torch.randn(4, 1, 2))


def embedded(table, head):
    ids = torch.tensor([1, 1, 3, 0, 2, 4])
    return [table, head], supervised(lambda: head(table(ids).tanh()), F.cross_entropy, ids)


@model
def tied():
    table, head = nn.Embedding(5, 3), nn.Linear(3, 5)
    head.weight = table.weight
    return embedded(table, head)


@model
def padding_index():
    return embedded(nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 5))


@model
def sparse_embedding():
    return embedded(nn.Embedding(5, 3, sparse=True, padding_idx=2), nn.Linear(3, 5))


@model
def frozen_and_unused():
    net, unused, x = perceptron(3, 6, 6, 1), nn.Linear(2, 2), torch.randn(8, 3)
    net[0].weight.requires_grad_(False)
    net[2].bias.requires_grad_(False)
    return [net, unused], supervised(lambda: net(x), F.mse_loss, x[:, :1].sin())


@model
def residual_blocks():
    first, block, x = nn.Linear(2, 4), perceptron(4, 3, 4, activation=nn.SiLU), torch.randn(9, 2)

    def forward():
        h = first(x)
        h = h + block(h)
        return (h + block(h))[:, :2]

    return [first, block], supervised(forward, F.mse_loss, x.cos())


@model
def reshaped_between_layers():
    first, second, x = nn.Linear(2, 3), nn.Linear(6, 2), torch.randn(4, 2, 2, requires_grad=True)
    closure = supervised(lambda: second(first(x).tanh().flatten(1)), F.mse_loss, x[:, 0].detach())
    return [first, second], closure


@model
def physics_informed():
    net, ends = perceptron(1, 6, 6, 1), torch.tensor([[0.0], [1.0]])
    x = torch.linspace(0, 1, 9)[:, None].requires_grad_()

    def closure():
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return ravine.least_squares(bend + x.sin(), net(ends), weights=[1, 3])

    return [net], closure
