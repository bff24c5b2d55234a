"""The textbook and Keras forms against their formulas, written out again in NumPy."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from numpy import maximum, sqrt

from ravine import optim

LR, GAMMA, B1, B2, EPS = 0.3, 0.8, 0.7, 0.6, 0.05  # a large ε shows where it is added


class Subclass(torch.Tensor):
    """Takes the route of other devices: the rule on tensors."""


def moments(s, g):
    s["m"], s["v"] = B1 * s["m"] + (1 - B1) * g, B2 * s["v"] + (1 - B2) * g**2
    s["w"], s["u"] = maximum(s["w"], s["v"]), maximum(B2 * s["u"], abs(g))
    s["G"], s["E"] = s["G"] + g**2, GAMMA * s["E"] + (1 - GAMMA) * g**2
    return s


def momentum(s, g, lr, t):
    s["velocity"] = GAMMA * s["velocity"] + lr * g
    return s["velocity"]


def adadelta(s, g, lr, t):
    delta = g * sqrt(s["D"] + EPS) / sqrt(s["E"] + EPS)
    s["D"] = GAMMA * s["D"] + (1 - GAMMA) * delta**2
    return lr * delta


def textbook_adamax(s, g, lr, t):
    return np.divide(lr * s["m"] / (1 - B1**t), s["u"], np.zeros_like(g), where=s["u"] > 0)


def textbook_nadam(s, g, lr, t):
    m_hat, v_hat = s["m"] / (1 - B1**t), s["v"] / (1 - B2**t)
    return lr * (B1 * m_hat + (1 - B1) * g / (1 - B1**t)) / (sqrt(v_hat) + EPS)


def keras_adam(key):
    return lambda s, g, lr, t: lr * sqrt(1 - B2**t) / (1 - B1**t) * s["m"] / (sqrt(s[key]) + EPS)


def keras_nadam(s, g, lr, t):
    mu = B1 * (1 - 0.5 * 0.96 ** (np.arange(1, t + 2) * 0.004))
    m_bar = (1 - mu[-2]) * g / (1 - mu[:-1].prod()) + mu[-1] * s["m"] / (1 - mu.prod())
    return lr * m_bar / (sqrt(s["v"] / (1 - B2**t)) + EPS)


def nesterov(s, g, lr, t):
    return GAMMA * momentum(s, g, lr, t) + lr * g


def textbook_adam(s, g, lr, t):
    return lr * s["m"] / (1 - B1**t) / (sqrt(s["v"] / (1 - B2**t)) + EPS)


BETAS = {"betas": (B1, B2), "eps": EPS}
TEXTBOOK = [
    ("SGD", {"momentum": GAMMA}, momentum),
    ("SGD", {"momentum": GAMMA, "nesterov": True}, nesterov),
    ("Adagrad", {"eps": EPS}, lambda s, g, lr, t: lr * g / sqrt(s["G"] + EPS)),
    ("RMSprop", {"alpha": GAMMA, "eps": EPS}, lambda s, g, lr, t: lr * g / sqrt(s["E"] + EPS)),
    ("Adadelta", {"rho": GAMMA, "eps": EPS}, adadelta),
    ("Adam", BETAS, textbook_adam),
    ("Adam", BETAS | {"amsgrad": True}, lambda s, g, lr, t: lr * s["m"] / (sqrt(s["w"]) + EPS)),
    ("Adamax", BETAS, textbook_adamax),
    ("NAdam", BETAS, textbook_nadam),
]
KERAS_BETAS = {"beta_1": B1, "beta_2": B2, "epsilon": EPS}
RHO = {"rho": GAMMA, "epsilon": EPS}
KERAS = [
    ("SGD", {}, lambda s, g, lr, t: lr * g),
    ("SGD", {"momentum": GAMMA}, momentum),
    ("SGD", {"momentum": GAMMA, "nesterov": True}, nesterov),
    ("Adagrad", {}, lambda s, g, lr, t: lr * g / (sqrt(s["G"]) + 1e-7)),
    ("RMSprop", RHO, lambda s, g, lr, t: lr * g / (sqrt(s["E"]) + EPS)),
    ("Adadelta", RHO, adadelta),
    ("Adam", KERAS_BETAS, keras_adam("v")),
    ("Adam", KERAS_BETAS | {"amsgrad": True}, keras_adam("w")),
    ("Adamax", KERAS_BETAS, lambda s, g, lr, t: lr / (1 - B1**t) * s["m"] / (s["u"] + EPS)),
    ("Nadam", KERAS_BETAS, keras_nadam),
]


def follow(make, formula, kind, *, decay=0.0, schedule=False, clip=lambda g: g):
    """Eight steps on two groups, the first weight of which never has a gradient."""
    random = np.random.default_rng(0)
    theta, state = random.normal(size=22), defaultdict(float)
    params = [part.clone().as_subclass(kind) for part in torch.tensor(theta).split(11)]
    optimizer = make([{"params": [p]} for p in params])
    for t in range(1, 9):
        g, lr = random.normal(size=22) * (np.arange(22) > 0), LR / (1 + decay * (t - 1))
        for p, part, group in zip(params, np.split(g, 2), optimizer.param_groups, strict=True):
            p.grad = torch.tensor(part)
            group["lr"] = lr if schedule else LR
        optimizer.step()
        assert np.array_equal(torch.cat([p.grad for p in params]), g)
        theta = theta - formula(moments(state, clip(g)), clip(g), lr, t)
    np.testing.assert_allclose(torch.cat(params).numpy(), theta, rtol=1e-11)


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
@pytest.mark.parametrize(("name", "options", "formula"), TEXTBOOK)
def test_textbook(name, options, formula, kind):
    def make(groups):
        return getattr(optim, name)(groups, **options, textbook=True)

    follow(make, formula, kind, decay=0.2, schedule=True)


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
@pytest.mark.parametrize(("name", "options", "formula"), KERAS)
def test_keras_with_decay_and_clipping(name, options, formula, kind):
    decay = {} if name == "Nadam" else {"decay": 0.2}

    def make(groups):
        return getattr(optim.keras, name)(groups, **options, **decay, clipnorm=4.2, clipvalue=1.2)

    def clip(g):
        return (g * min(1, 4.2 / np.linalg.norm(g))).clip(-1.2, 1.2)

    follow(make, formula, kind, clip=clip, **decay)


def test_nesterov_parameters_are_the_look_ahead_point():
    p = torch.ones(1, dtype=torch.float64)
    optimizer = optim.SGD([p], lr=LR, momentum=GAMMA, nesterov=True, textbook=True)
    theta, v = 1.0, 0.0
    for _ in range(5):  # on θ⁴/4
        p.grad = p**3
        optimizer.step()
        v = GAMMA * v + LR * (theta - GAMMA * v) ** 3
        theta -= v
    assert p.item() == pytest.approx(theta - GAMMA * v, rel=1e-12)


def test_keras_defaults():
    moments = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": None}
    expected = {
        "SGD": {"lr": 0.01, "momentum": 0, "decay": 0, "nesterov": False},
        "Adagrad": {"lr": 0.01, "epsilon": None, "decay": 0},
        "RMSprop": {"lr": 0.001, "rho": 0.9, "epsilon": None, "decay": 0},
        "Adadelta": {"lr": 1, "rho": 0.95, "epsilon": None, "decay": 0},
        "Adam": {"lr": 0.001, **moments, "decay": 0, "amsgrad": False},
        "Adamax": {"lr": 0.002, **moments, "decay": 0},
        "Nadam": {"lr": 0.002, **moments, "schedule_decay": 0.004},
    }
    for name, defaults in expected.items():
        optimizer = getattr(optim.keras, name)([torch.ones(1)])
        assert optimizer.defaults == defaults | {"clipnorm": None, "clipvalue": None}


def test_keras_clips_a_gradient_whose_norm_overflows_float16():
    p = torch.zeros(400, dtype=torch.float16)
    p.grad = torch.full_like(p, 60_000)
    optim.keras.SGD([p], lr=1, clipnorm=20).step()
    assert (p == -1).all()


def test_keras_clips_a_sparse_gradient_by_its_summed_rows():
    table = torch.nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1))
    table(torch.tensor([1, 1, 1, 3, 3, 3, 3])).sum().backward()
    optim.keras.SGD(table.parameters(), lr=1, clipnorm=1).step()
    assert table.weight.flatten().tolist() == pytest.approx([0, -0.6, 0, -0.8])


@pytest.mark.parametrize("bad", [{"lr": -1}, {"beta_2": 1}, {"clipnorm": -1}, {"clip_norm": 1}])
def test_keras_names_a_bad_argument(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        optim.keras.Adam([torch.ones(1)], **bad)
