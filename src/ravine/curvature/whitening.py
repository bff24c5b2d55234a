"""A loss as a sum of squares: with its Hessian in the outputs H = LLᵀ, G is the Gram of LᵀJ."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ravine.curvature import graph
from ravine.curvature.closures import Evaluation
from ravine.curvature.graph import Root
from ravine.curvature.jacobian import named_failures
from ravine.curvature.losses import Elementwise, LossHessian, Softmax, loss_hessian
from ravine.curvature.parameters import Parameters


@dataclass
class Block:
    """A tensor that the loss reads, with L = diag(scale), or (I − p1ᵀ)·diag(scale) for logits."""

    root: Root
    scale: Tensor  # in the root's shape
    p: Tensor | None = None
    dim: int = -1

    def colour(self, flat: Tensor) -> Tensor:
        """Lu, as a cotangent for the root."""
        u = flat.view(self.scale.shape).to(self.scale.dtype) * self.scale
        return u if self.p is None else u - self.p * u.sum(self.dim, keepdim=True)

    def whiten(self, change: Tensor) -> Tensor:
        """Lᵀ times a change of the root, flat."""
        if self.p is not None:
            change = change - (self.p * change).sum(self.dim, keepdim=True)
        return (change * self.scale).reshape(-1)


@dataclass
class Squares:
    """The blocks of one batch's loss."""

    evaluation: Evaluation
    blocks: list[Block]
    ridge: Tensor | None  # the diagonal Hessian of a penalty on the weights, flat
    even: bool  # whether the curvature is much the same for all elements, as for squared error

    @classmethod
    def find(cls, evaluation: Evaluation, params: Parameters) -> "Squares | None":
        """None where H has no simple square root."""
        with named_failures(), torch.enable_grad():
            H = loss_hessian(evaluation, params)
            if isinstance(H, Softmax):
                block = Block(H.roots[0], H.cp.clamp_min(0).sqrt(), H.p, H.dim)
                return cls(evaluation, [block], None, even=False)
            diagonals = H.diagonals if isinstance(H, Elementwise) else _diagonals(H, params)
        if diagonals is None:
            return None
        blocks, penalties, even = [], {}, True
        for root, h in zip(H.roots, diagonals, strict=True):
            assert isinstance(root, Tensor)
            if not any(root is output for output in evaluation.outputs):
                penalties[id(root)] = h.clamp_min(0).expand(root.shape)
            elif root.numel():
                blocks.append(Block(root, h.clamp_min(0).sqrt().expand(root.shape)))
                even = even and (not h.ndim or bool(h.min() > 1e-3 * h.max()))
        ridge = params.join([penalties.get(id(p)) for p in params]) if penalties else None
        return cls(evaluation, blocks, ridge, even and ridge is None)

    @property
    def size(self) -> int:
        return sum(block.scale.numel() for block in self.blocks)

    def residuals(self) -> Tensor | None:
        """The r for which (LᵀJ)ᵀr is the gradient, where there is a well-scaled one."""
        roots = [block.root for block in self.blocks if isinstance(block.root, Tensor)]
        if self.evaluation.scales is not None:
            return _joined([b.whiten(r.detach()) for b, r in zip(self.blocks, roots, strict=True)])
        if not self.even or (len(roots) > 1 and _nested(roots)):
            return None
        slopes = torch.autograd.grad(self.evaluation.loss, roots, retain_graph=True)
        return _joined(
            [(s / b.scale).reshape(-1) for s, b in zip(slopes, self.blocks, strict=True)]
        )

    def changes(self, outputs: tuple[Tensor, ...]) -> list[Tensor] | None:
        """Lᵀ times each block's change, given the outputs of the same batch at another point."""
        if self._places is None or len(outputs) != len(self.evaluation.outputs):
            return None
        changes = []
        for block, (place, before) in zip(self.blocks, self._places, strict=True):
            if outputs[place].shape != before.shape:
                return None
            changes.append(block.whiten(outputs[place] - before))
        return changes

    @cached_property
    def _places(self) -> list[tuple[int, Tensor]] | None:
        """Each block's index among the outputs, and its value; None if one is not among them."""
        outputs = enumerate(self.evaluation.outputs)
        known = {graph.edge(each): (i, each.detach()) for i, each in outputs if each.requires_grad}
        edges = [graph.edge(block.root) for block in self.blocks]
        return [known[edge] for edge in edges] if all(edge in known for edge in edges) else None


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _nested(roots: list[Tensor]) -> bool:
    """Whether one output is computed from another, so that their slopes would overlap."""
    ends = [graph.edge(root) for root in roots]
    return sum(each in ends for each in graph.edges(roots)) > len(ends)


def _diagonals(H: LossHessian, params: Parameters) -> list[Tensor] | None:
    """H's diagonal, if a random product shows that there is nothing else."""
    ones = [torch.ones_like(root) for root in H.roots if isinstance(root, Tensor)]
    generator = torch.Generator(params.device).manual_seed(0)
    probes = [one.clone().normal_(generator=generator) for one in ones]
    diagonals = [h.detach() for h in H(ones)]
    for h, probe, product in zip(diagonals, probes, H(probes), strict=True):
        error = (product.detach() - h * probe).norm()
        if not error <= math.sqrt(torch.finfo(h.dtype).eps) * h.norm():
            return None
    return diagonals
