"""Problems that need no download. To add one, write its function and name it in `PROBLEMS`."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ravine.compare import long_lag
from ravine.compare.problem import Problem, Setup
from ravine.curvature import least_squares

_CLASSIC = "sgd", "momentum", "nesterov", "adagrad", "adadelta", "rmsprop", "adam"
_STOCHASTIC = "sgd", "nesterov", "adagrad", "rmsprop", "adam", "muon", "hf"
_LAG = 50


def mlp(*widths: int, activation: type[nn.Module] = nn.Tanh) -> nn.Sequential:
    layers = ((nn.Linear(*pair), activation()) for pair in itertools.pairwise(widths))
    return nn.Sequential(*[*itertools.chain(*layers)][:-1])


def surface(
    name: str,
    description: str,
    function: Callable[[Tensor, Tensor], Any],
    start: tuple[float, float],
    bounds: tuple[float, float, float, float],
    second_order: tuple[str, ...] = ("cg", "lbfgs", "newton", "hf", "lm"),
) -> Problem:
    """A function of x and y whose lowest value is 0. Each seed moves the start by about 2%."""

    def build() -> Setup:
        point = nn.ParameterList([torch.tensor(start).double() * (1 + 0.02 * torch.randn(2))])
        (xy,) = point
        return Setup(point, forward=lambda _: function(*xy.unbind()))

    return Problem(name, build, description, _CLASSIC + second_order, bounds)


def _valley(x: Tensor, y: Tensor) -> Any:
    return least_squares(torch.stack([0.8 * x + 0.6 * y, 20 * (0.8 * y - 0.6 * x)]))


def _rosenbrock(x: Tensor, y: Tensor) -> Any:
    return least_squares(torch.stack([1 - x, 10 * (y - x * x)]), weights=[2])


def _beale(x: Tensor, y: Tensor) -> Any:
    misses = [c - x + x * y**k for k, c in enumerate((1.5, 2.25, 2.625), 1)]
    return least_squares(torch.stack(misses), weights=[3])


def _saddle(x: Tensor, y: Tensor) -> Tensor:
    return x * x + (y * y - 0.5).square()


def _plateau(x: Tensor, y: Tensor) -> Tensor:
    return -torch.expm1(-x * x - 2 * y * y)


@functools.cache
def _digit_images() -> tuple[Tensor, Tensor]:
    """The UCI handwritten digits (Alpaydin and Kaynak 1998) that come with scikit-learn."""
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return (pixels / 16).float()[order], labels[order]


def digits() -> Setup:
    x, y = _digit_images()
    model = mlp(64, 64, 32, 10, activation=nn.ReLU)
    return Setup(model, nn.CrossEntropyLoss(), (x[400:], y[400:]), (x[:400], y[:400]))


def autoencoder() -> Setup:
    x, _ = _digit_images()
    widths = 64, 96, 48, 24, 6
    halves = (mlp(*side, activation=nn.Sigmoid) for side in (widths, widths[::-1]))
    model = nn.Sequential(*halves, nn.Sigmoid())
    for layer in model.modules():
        if isinstance(layer, nn.Linear):  # Martens's start: a few large weights into each unit
            share = min(1, 15 / layer.in_features)
            layer.weight.data.normal_().mul_(torch.rand_like(layer.weight) < share)
    return Setup(model, nn.MSELoss(), (x, x))


def bag_of_words() -> Setup:
    """Made-up documents, in which the rare words say the most about the label."""
    words, rng = 50_000, torch.Generator().manual_seed(0)
    rank = torch.arange(1.0, words + 1)
    x = torch.multinomial(1 / rank, 104_000 * 20, True, generator=rng).view(-1, 20)
    evidence = torch.randn(words, generator=rng) * rank.log() / 8
    y = torch.bernoulli(evidence[x].sum(1, keepdim=True).sigmoid(), generator=rng)
    model = nn.EmbeddingBag.from_pretrained(torch.zeros(words, 1), False, mode="sum", sparse=True)
    data, validation = (x[4000:], y[4000:]), (x[:4000], y[:4000])
    return Setup(model, nn.BCEWithLogitsLoss(), data, validation, batch_size=256)


def pinn() -> Setup:
    model = mlp(2, 20, 20, 1).double()
    inside, along = torch.rand(300, 2).double().requires_grad_(), torch.rand(4, 25).double()
    ends = torch.tensor([[0.0], [1], [0], [1]]).expand_as(along)
    sides = torch.stack([along, ends], 2)
    edge, test = (
        torch.cat([sides[:2], sides[2:].flip(2)]).flatten(0, 1),
        torch.rand(1000, 2).double(),
    )

    def exact(points: Tensor) -> Tensor:
        return torch.sin(math.pi * points.detach()).prod(1, keepdim=True)

    def slope(values: Tensor) -> Tensor:
        return torch.autograd.grad(values.sum(), inside, create_graph=True)[0]

    def forward(_: None) -> Any:
        du = slope(model(inside))
        laplacian = slope(du[:, 0])[:, :1] + slope(du[:, 1])[:, 1:]
        return least_squares(laplacian + source, model(edge), weights=[1, 100])

    source, answer = 2 * math.pi**2 * exact(inside), exact(test)
    return Setup(model, forward=forward, validation=lambda: F.mse_loss(model(test), answer).item())


def characters() -> Setup:
    from ravine.text import files
    from ravine.text.corpus import read_corpus
    from ravine.text.network import Architecture, Network
    from ravine.text.vocabulary import Characters

    corpus = read_corpus(files.read([]), Characters(), 256)
    windows = torch.tensor(corpus.ids).long().unfold(0, 33, 32)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    model = Network(Architecture("mrnn", 96, 1, 96, None), len(corpus.vocabulary))

    def forward(batch: Tensor) -> Any:
        hidden, _ = model(batch.t()[:-1])
        costs, logits = model.costs(hidden, batch.t()[1:])
        return costs.mean(), logits, hidden

    return Setup(model, None, windows[256:], windows[:256], forward, batch_size=32, clip=1.0)


def _lagged(task: long_lag.Task) -> Setup:
    model, test = long_lag.Network(task), task.sample(_LAG, 512)
    data = functools.partial(task.sample, _LAG)
    return Setup(model, None, data, [test], model.evaluate, batch_size=64, clip=1.0)


_NO_RESIDUALS = "cg", "lbfgs", "newton"
_ALL = [
    surface(
        "valley",
        "A quadratic, 400 times more curved across than along.",
        _valley,
        (-3.5, -1.5),
        (-4, 2, -3, 2),
    ),
    surface(
        "rosenbrock", "Rosenbrock's curved valley.", _rosenbrock, (-1.2, 1), (-1.8, 1.8, -0.8, 2.2)
    ),
    surface(
        "beale",
        "Beale's function: steep walls around a flat floor.",
        _beale,
        (1, 1.5),
        (-0.5, 4, -1.5, 2),
    ),
    surface(
        "saddle",
        "x² + (y² − ½)², from just off the ridge of its saddle.",
        _saddle,
        (1, 1e-4),
        (-0.7, 1.2, -1, 1),
        _NO_RESIDUALS,
    ),
    surface(
        "plateau",
        "A well in a plain, from where the slope is 10⁻⁴.",
        _plateau,
        (-2.5, 1.5),
        (-3, 1.5, -1.5, 2),
        _NO_RESIDUALS,
    ),
    Problem(
        "digits", digits, "A small ReLU net that classifies 8 × 8 digits.", (*_STOCHASTIC, "lbfgs")
    ),
    Problem(
        "autoencoder",
        autoencoder,
        "An 8-layer sigmoid autoencoder of 8 × 8 digits.",
        (*_STOCHASTIC, "lbfgs"),
    ),
    Problem(
        "bag-of-words",
        bag_of_words,
        "Logistic regression on 50,000 words, with sparse gradients.",
        (*_CLASSIC, "lbfgs"),
    ),
    Problem(
        "pinn",
        pinn,
        "A physics-informed net for Poisson's equation, scored against the true solution.",
        ("nesterov", "adam", "muon", "lbfgs", "hf", "lm"),
    ),
    Problem(
        "characters",
        characters,
        "A multiplicative RNN that predicts English, character by character.",
        _STOCHASTIC,
    ),
    *(
        Problem(
            name,
            functools.partial(_lagged, task),
            f"The {name} task over {_LAG} steps, for 64 tanh units.",
            ("nesterov", "rmsprop", "adam", "muon", "hf"),
        )
        for name, task in long_lag.TASKS.items()
    ),
]
PROBLEMS = {problem.name: problem for problem in _ALL}
