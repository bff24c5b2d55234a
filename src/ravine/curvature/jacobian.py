"""Products with the Jacobian of a kept graph, and with its transpose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ravine.curvature import graph
from ravine.curvature.graph import Root
from ravine.curvature.parameters import Parameters


class Jacobian:
    """J = ∂roots/∂θ for any graph.

    Jᵀw is a backward pass. It is linear in w, so Jv is the derivative of vᵀJᵀw in w: a backward
    pass through the backward pass, whose graph is built once.
    """

    def __init__(self, roots: Sequence[Root], params: Parameters) -> None:
        self.roots, self.params = roots, params

    def push(self, vector: Tensor) -> list[Tensor]:
        """Jv, as a tensor for each root."""
        w, pulled = self._backward_pass
        if not pulled:  # no trained parameter lies under the roots
            return [torch.zeros_like(each) for each in w]
        parts = self.params.split(vector)
        with named_failures():
            ends, along = list(pulled.values()), [parts[i] for i in pulled]
            return list(torch.autograd.grad(ends, w, along, True, materialize_grads=True))

    def pull(self, cotangents: Sequence[Tensor]) -> Tensor:
        """Jᵀu, flat."""
        return self.params.join(self.params.grad(self.roots, cotangents))

    @cached_property
    def _backward_pass(self) -> tuple[list[Tensor], dict[int, Tensor]]:
        w = [_zeros(*graph.edge(root)).requires_grad_() for root in self.roots]
        with torch.enable_grad():
            parts = self.params.grad(self.roots, w, graph=True)
            live = {i: p.to_dense() for i, p in enumerate(parts) if p is not None}
        return w, {i: part for i, part in live.items() if part.requires_grad}


@contextmanager
def named_failures() -> Iterator[None]:
    """Turn torch's complaint of a missing derivative into one that says what it means here."""
    try:
        yield
    except RuntimeError as error:
        if "derivative" not in str(error) or "not implemented" not in str(error):
            raise
        raise ValueError(
            f"the closure uses an operation with no second derivative: {error}"
        ) from None


def check_custom_functions(roots: Sequence[Root]) -> None:
    """Refuse an autograd.Function whose backward pass autograd cannot follow.

    Beside a skip path such a function would drop out of the product without any error.
    """
    for node in graph.nodes(roots):
        custom = isinstance(node, BackwardCFunction) and not hasattr(node, "products")
        if custom and not _followed(node):
            raise ValueError(
                f"the closure uses {graph.kind(node)}, an operation with no second derivative: "
                "write its backward in torch operations, without once_differentiable or detach"
            )


@torch.enable_grad()
def _followed(node: graph.Node) -> bool:
    """Whether ⟨Jv, u⟩ = ⟨v, Jᵀu⟩ holds for this node alone, with v = Jᵀu."""
    blanks = [_zeros(node, slot) for slot in range(len(node._input_metadata))]
    generator = torch.Generator(blanks[0].device).manual_seed(0)
    u = [b.normal_(generator=generator).requires_grad_() for b in blanks if b.is_floating_point()]
    try:
        results = node.apply(*blanks)
        parts = results if isinstance(results, tuple) else (results,)
        pulled = [part for part in parts if isinstance(part, Tensor) and part.any()]
        if not pulled:
            return True
        v = [part.detach() for part in pulled]
        pushed = torch.autograd.grad(pulled, u, v, retain_graph=True, materialize_grads=True)
    except RuntimeError:
        return False
    left = sum(float((a.double() * b.detach()).sum()) for a, b in zip(pushed, u, strict=True))
    right = sum(float(part.double().square().sum()) for part in v)
    return not abs(left - right) > torch.finfo(v[0].dtype).eps ** 0.5 * right


def _zeros(node: graph.Node, slot: int) -> Tensor:
    like = node._input_metadata[slot]
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
