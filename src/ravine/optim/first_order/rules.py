"""The update rules. Each takes a gradient g, advances its state s, and returns Δ in θ ← θ − Δ.

This is the only copy of the maths. A rule runs as it stands on tensors, and `codegen` compiles it
by running it on symbols. So it may use arithmetic and the tensor methods that `symbols.Symbol`
has, and may branch on a setting that is a bool, a string or None, but never on a number.

`form` names the convention, "torch", "keras" or "textbook", and `s.t` counts steps from 1.
"""

from collections.abc import Callable
from types import SimpleNamespace as State
from typing import Any

X = Any  # a number for each element: a tensor or a symbol
Rule = Callable[..., X]


def update(
    rule: Rule,
    theta: X,
    g: X,
    s: State,
    *,
    lr: float,
    lr_decay: float | None = None,
    weight_decay: float | None = None,
    decoupled: bool = False,
    maximize: bool = False,
    grad_scale: float | None = None,
    grad_limit: float | None = None,
    **settings: Any,
) -> X:
    """The new θ: the rule, inside the options that all rules share."""
    if hasattr(s, "step"):
        s.step = s.step + 1
        s.t = s.step.item()
    if lr_decay is not None:
        lr = lr / (1 + lr_decay * (s.t - 1))
    if grad_scale is not None:
        g = grad_scale * g
    if grad_limit is not None:
        g = g.clamp(-grad_limit, grad_limit)
    if maximize:
        g = -g
    if weight_decay is not None and decoupled:
        theta = (1 - lr * weight_decay) * theta
    elif weight_decay is not None:
        g = g + weight_decay * theta
    return theta - rule(g, s, lr, **settings)


def sgd(
    g: X, s: State, lr: float, momentum: float | None, dampening: float, nesterov: bool, form: str
) -> X:
    """v ← γv + ηg, and Δ = v. torch keeps η outside v, which matters once η changes."""
    if momentum is None:
        return lr * g
    if form != "torch":
        g = lr * g
    s.v = momentum * s.v + (1 - dampening) * g
    delta = g + momentum * s.v if nesterov else s.v
    return lr * delta if form == "torch" else delta


def adagrad(g: X, s: State, lr: float, eps: float, form: str) -> X:
    """Duchi, Hazan and Singer 2011."""
    s.G = s.G + g * g
    return lr * g / _root(s.G, eps, form)


def adadelta(g: X, s: State, lr: float, rho: float, eps: float) -> X:
    """Zeiler 2012."""
    s.E = rho * s.E + (1 - rho) * g * g
    delta = ((s.D + eps) / (s.E + eps)).sqrt() * g
    s.D = rho * s.D + (1 - rho) * delta * delta
    return lr * delta


def rmsprop(
    g: X,
    s: State,
    lr: float,
    rho: float,
    eps: float,
    momentum: float | None,
    centered: bool,
    form: str,
) -> X:
    """Tieleman and Hinton 2012; centred, and with momentum, as in Graves 2013."""
    s.E = variance = rho * s.E + (1 - rho) * g * g
    if centered:
        s.m = s.m + (1 - rho) * (g - s.m)
        variance = s.E - s.m * s.m
    delta = g / _root(variance, eps, form)
    if momentum is not None:
        s.v = delta = momentum * s.v + delta
    return lr * delta


def adam(
    g: X, s: State, lr: float, beta1: float, beta2: float, eps: float, amsgrad: bool, form: str
) -> X:
    """Kingma and Ba 2015; AMSGrad is from Reddi, Kale and Kumar 2018."""
    s.m = s.m + (1 - beta1) * (g - s.m)
    s.v = v = beta2 * s.v + (1 - beta2) * g * g
    if amsgrad:
        s.w = v = s.w.maximum(s.v)
    if amsgrad and form == "textbook":
        return lr * s.m / (v.sqrt() + eps)
    bias1, root_bias2 = 1 - beta1**s.t, (1 - beta2**s.t) ** 0.5
    if form == "keras":
        eps = eps / root_bias2
    return lr / bias1 * s.m / (v.sqrt() / root_bias2 + eps)


def adamax(g: X, s: State, lr: float, beta1: float, beta2: float, eps: float, form: str) -> X:
    """Kingma and Ba 2015, section 7."""
    s.m = s.m + (1 - beta1) * (g - s.m)
    s.u = (beta2 * s.u).maximum(g.abs() + eps if form == "torch" else g.abs())
    delta = lr / (1 - beta1**s.t) * s.m / (s.u + eps if form == "keras" else s.u)
    return delta.where(s.u != 0, 0.0) if form == "textbook" else delta


def nadam(
    g: X, s: State, lr: float, beta1: float, beta2: float, eps: float, warmup: float, form: str
) -> X:
    """Dozat 2016. Outside the textbook, the momentum μ warms up from β₁/2 to β₁."""
    s.m = s.m + (1 - beta1) * (g - s.m)
    s.v = beta2 * s.v + (1 - beta2) * g * g
    if form == "textbook":
        lookahead = (beta1 * s.m + (1 - beta1) * g) / (1 - beta1**s.t)
    else:
        mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (warmup * t)) for t in (s.t, s.t + 1))
        s.mu_product = s.mu_product * mu
        product = s.mu_product.item()
        lookahead = mu_next / (1 - product * mu_next) * s.m + (1 - mu) / (1 - product) * g
    return lr * lookahead / ((s.v / (1 - beta2**s.t)).sqrt() + eps)


def _root(square: X, eps: float, form: str) -> X:
    return (square + eps).sqrt() if form == "textbook" else square.sqrt() + eps
