"""What Hessian-free does about data that changes from step to step.

Martens's rules judge a step by the batch that it was fitted to. On fresh mini-batches that looks
ever better as λ falls and conjugate gradient goes deeper, while the step only learns the batch's
noise. The loss that the next step starts from shows how much of the gain was real.
"""

from torch import Tensor

from ravine.optim.second_order.base import State

MEMORY = 0.8  # of the running average
NOISY = 0.5  # the noise above which data counts as changing
OVERFIT = 0.4  # the share of the loss that a step may gain on its own batch alone

MIN_DEPTH, FIRST_DEPTH, FEW, MAX_DEPTH = 2.0, 3.0, 5.0, 250.0  # CG iterations
DEPTH_GROWTH = 1.25


def observe(state: State, value: float) -> float:
    """From this step's first value, the noise: the share of recent gains that did not last."""
    if "expected" not in state:
        return 0.0
    lost = abs(value - state["expected"])
    share = lost / state["gained"] if lost < state["gained"] else float(lost > 0)
    state["noise"] = MEMORY * state.get("noise", share) + (1 - MEMORY) * share
    return state["noise"]


def expect(state: State, before: float, after: float) -> None:
    """Note what a step did to the objective on its own data."""
    state["expected"], state["gained"] = after, abs(before - after)


def least_damping(noise: float, gain: float, origin: Tensor, step: Tensor) -> float:
    """The λ of a Gaussian prior as wide as the weights are (MacKay 1992).

    That is γ/(N‖θ‖²), where fitting γ parameters to the noise of N examples gains γ/2N. Even with
    no noise λ stays within reach of the values at which it has an effect.
    """
    size = float(origin.norm()) ** 2 + float(step.norm()) ** 2
    return 2 * max(noise, 1e-5) * gain / size if size else 0.0


def starts_afresh(state: State) -> bool:
    """Whether each batch gets a few CG iterations of its own, with no warm start.

    With Kronecker factors a few find all that a noisy batch can tell. With a weaker preconditioner
    it takes many, and they must build on the last step's.
    """
    return state["whitened"] and state.get("noise", 0.0) >= NOISY


def adapted_depth(state: State, wanted_more: bool, gain: float, value: float) -> float:
    """The limit on CG iterations: it grows while the last ones help and little noise is fitted."""
    depth, most = state["depth"], FEW if starts_afresh(state) else MAX_DEPTH
    overfits = state.get("noise", 0.0) * gain > OVERFIT * abs(value)
    if wanted_more and not overfits and depth <= most:
        return min(depth * DEPTH_GROWTH, most)
    return max(depth / DEPTH_GROWTH, MIN_DEPTH)
