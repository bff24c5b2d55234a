"""The Hessian of a loss in the model's outputs: the middle of JᵀHJ."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ravine.curvature import graph
from ravine.curvature.closures import Evaluation
from ravine.curvature.graph import Root
from ravine.linalg import empty

# Operations that only pick and rearrange elements. Moving the outputs past them changes no product.
_REARRANGING = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Clone", "Slice", "Select"}
_REARRANGING |= {"T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "ToCopy", "Alias", "Index"}


class LossHessian(Protocol):
    """H, over the tensors that the loss reads: outputs, and any weights that it penalises."""

    @property
    def roots(self) -> Sequence[Root]: ...

    def __call__(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        """Hu, for u given as a tensor for each root."""

    def sample(self, generator: torch.Generator) -> list[Tensor]:
        """A random u whose covariance is H."""


def loss_hessian(evaluation: Evaluation, params: Sequence[Tensor]) -> LossHessian:
    """H in closed form where the loss has one, and through autograd where it has not."""
    outputs = _checked_outputs(evaluation)
    if evaluation.scales is not None:
        pairs = zip(evaluation.outputs, evaluation.scales, strict=True)
        return Elementwise(outputs, [r.new_tensor(2 * s) for r, s in pairs if r.requires_grad])
    loss, stop = evaluation.loss, {graph.edge(output) for output in outputs}
    above = [each for each in graph.edges([loss], stop) if each not in stop]
    leaves = {id(graph.leaf(node)) for node, _ in above}
    penalised = [p for p in params if id(p) in leaves]
    if len(outputs) == 1 and not penalised:
        closed_form = _elementwise(loss, outputs[0]) or _softmax(loss, outputs[0], above)
        if closed_form is not None:
            return closed_form
    return General(loss, outputs, penalised)


def _checked_outputs(evaluation: Evaluation) -> list[Tensor]:
    if not evaluation.outputs:
        raise ValueError(
            "Gauss-Newton curvature needs the model's outputs: return (loss, outputs) from the "
            "closure, or use the exact Hessian"
        )
    live = [output for output in evaluation.outputs if output.requires_grad]
    if live and evaluation.scales is not None:
        return live
    reached = graph.reached(evaluation.loss, live)
    if not reached or len(reached) < len({graph.edge(output) for output in live}):
        raise ValueError(
            "the loss does not depend on the outputs that the closure returns: return the very "
            "tensors that the loss was computed from, not detached or reshaped afterwards"
        )
    return list(reached)


def random_signs(like: Tensor, generator: torch.Generator) -> Tensor:
    words = torch.empty(like.numel() // 8 + 1, dtype=torch.int64, device=like.device)
    octets = words.random_(-(2**63), None, generator=generator).view(torch.int8)  # eight a draw
    signs = octets[: like.numel()].bitwise_right_shift_(7).bitwise_or_(1)
    return empty(like.shape, like).copy_(signs.view(like.shape))


class Elementwise:
    """A diagonal H, as of squared error or binary cross-entropy."""

    def __init__(self, outputs: Sequence[Tensor], diagonals: Sequence[Tensor]) -> None:
        self.roots, self.diagonals = outputs, diagonals

    def __call__(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        return [u * h for u, h in zip(tangents, self.diagonals, strict=True)]

    def sample(self, generator: torch.Generator) -> list[Tensor]:
        pairs = zip(self.roots, self.diagonals, strict=True)
        return [random_signs(output, generator).mul_(h.sqrt()) for output, h in pairs]


class Softmax:
    """H = c·(diag(p) − ppᵀ) for each row of logits, as of cross-entropy."""

    def __init__(self, logits: Root, p: Tensor, c: Tensor, dim: int) -> None:
        self.roots, self.p, self.cp, self.dim = [logits], p, c * p, dim

    def __call__(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        return [self._centre(self.cp * tangents[0])]

    def sample(self, generator: torch.Generator) -> list[Tensor]:
        return [self._centre(random_signs(self.p, generator).mul_(self.cp.abs().sqrt_()))]

    def _centre(self, u: Tensor) -> Tensor:
        return u.addcmul_(self.p, u.sum(self.dim, keepdim=True), value=-1)


class General:
    """Any loss, differentiated twice with the outputs cut off from what made them."""

    def __init__(self, loss: Tensor, outputs: list[Tensor], penalised: list[Tensor]) -> None:
        self.roots = [*outputs, *penalised]
        self._cuts = [graph.edge(output) for output in outputs if not output.is_leaf]
        self._slopes = self._partials([loss], [torch.ones_like(loss)], keep=True)

    def __call__(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        curved = [i for i, slope in enumerate(self._slopes) if slope.requires_grad]
        return self._partials([self._slopes[i] for i in curved], [tangents[i] for i in curved])

    def sample(self, generator: torch.Generator) -> list[Tensor]:
        """√|H| times random signs, by a few steps of Lanczos: exact for few distinct curvatures."""
        start = _join([random_signs(root, generator) for root in self.roots])
        basis, images = [start / start.norm()], []
        for _ in range(4):
            images.append(_join(self(self._split(basis[-1]))))
            known = torch.stack(basis)
            rest = images[-1] - (known @ images[-1]) @ known
            if len(images) == 4 or rest.norm() <= 1e-3 * images[-1].norm():
                break
            basis.append(rest / rest.norm())
        values, vectors = torch.linalg.eigh((known @ torch.stack(images).T).double().nan_to_num())
        mixture = vectors @ (values.abs().sqrt() * vectors[0])
        return self._split(start.norm() * mixture.to(known.dtype) @ known)

    def _split(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([root.numel() for root in self.roots])
        return [part.view(r.shape).to(r.dtype) for part, r in zip(parts, self.roots, strict=True)]

    def _partials(self, of: list[Tensor], along: list[Tensor], keep: bool = False) -> list[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(self.roots)
        with ExitStack() as hooks:
            for node, slot in self._cuts:
                hooks.enter_context(node.register_prehook(partial(_block, slot)))
            if of:
                found = torch.autograd.grad(of, self.roots, along, True, keep, allow_unused=True)
        pairs = zip(found, self.roots, strict=True)
        return [torch.zeros_like(r) if part is None else part.to_dense() for part, r in pairs]


def _join(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _block(slot: int, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(
        torch.zeros_like(g) if i == slot and g is not None else g for i, g in enumerate(gradients)
    )


def _elementwise(loss: Tensor, output: Tensor) -> Elementwise | None:
    node: graph.Node = loss.grad_fn
    kind = graph.kind(node)
    if kind not in ("MseLoss", "BinaryCrossEntropyWithLogits"):
        return None
    first, *others = node.next_functions
    if first != graph.edge(output) or any(other is not None for other, _ in others):
        return None
    if node._saved_target.shape != output.shape:
        return None
    scale = 1 / output.numel() if node._saved_reduction == 1 else 1.0  # 1 is "mean"
    if kind == "MseLoss":
        return Elementwise([output], [output.new_tensor(2 * scale)])
    if node._saved_weight is not None or node._saved_pos_weight is not None:
        return None
    p = output.detach().sigmoid()
    return Elementwise([output], [(1 - p).mul_(p).mul_(scale)])


def _softmax(loss: Tensor, output: Tensor, above: list[graph.Edge]) -> Softmax | None:
    """Recognise a loss that is linear in log_softmax(output), and reads the output no other way."""
    found = {node for node, _ in above if graph.kind(node) == "LogSoftmax"}
    if len(found) != 1:
        return None
    (node,) = found
    below = logits = node.next_functions[0]
    while below != graph.edge(output):
        if graph.kind(below[0]) not in _REARRANGING:
            return None
        below = below[0].next_functions[0]
    if below in graph.edges([loss], stop={(node, 0), below}):
        return None
    linear = _REARRANGING | {"NllLoss", "NllLoss2D"}
    only_linear = all(graph.kind(each) in linear for each, _ in above if each is not node)
    (slope,) = torch.autograd.grad(loss, [GradientEdge(node, 0)], None, True, not only_linear)
    if slope.requires_grad:
        return None
    dim = node._saved_dim - 2**64 * (node._saved_dim >= 2**63)  # stored unsigned
    p = node._saved_result.detach().exp()
    return Softmax(GradientEdge(*logits), p, -slope.sum(dim, keepdim=True), dim)
