"""A whole sequence as one autograd node, differentiable to any order."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ravine.nn.cells import Cell, Weights
from ravine.nn.passes import Arguments, Pass, Record


class Product(NamedTuple):
    """One matrix of a scan, with what it read and the gradient of what it made at each step.

    A scan's autograd node lists these through `node.products(grad_outputs)`.
    """

    weight: Tensor  # (out, in)
    bias: Tensor | None
    inputs: Tensor  # (T, B, in), or (T, B) token ids
    deltas: Tensor  # (T, B, out)


def scan(
    cell: Cell, x: Tensor, state: Sequence[Tensor], weights: Sequence[Weights]
) -> tuple[Tensor, list[Tensor]]:
    """Run `cell` along the first axis of x. Returns every hidden state, and the last state."""
    arguments = Arguments(x.contiguous(), state, weights)
    flat = arguments.flat()
    if torch._C._are_functorch_transforms_active():
        output, *last = unrolled(cell, arguments)
    elif torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in flat):
        output, *last = _Scan.apply(cell, *flat)
    else:
        with torch.no_grad():
            (output, *last), _ = Pass(cell, arguments).forward(keep=False)
    return output, last


def unrolled(cell: Cell, arguments: Arguments) -> list[Tensor]:
    """The same scan as an ordinary autograd loop: slow, but open to every transform."""
    x, state, weights = arguments
    driven = [_linear(x, w.input, w.input_bias) for w in weights]
    outputs = []
    for step in zip(*driven, strict=True):
        results = state
        for stage, w, from_input in zip(cell, weights, step, strict=True):
            from_state = F.linear(results[0], w.recurrent, w.recurrent_bias)
            products = [from_input + from_state] if stage.summed else [from_input, from_state]
            pieces = [piece for product in products for piece in product.chunk(stage.gates, 1)]
            results = stage.equation(*pieces, *state[: stage.states])
        state = results
        outputs.append(state[0])
    return [torch.stack(outputs), *state]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_floating_point():
        return F.linear(x, weight, bias)
    rows = F.embedding(x, weight.t())
    return rows if bias is None else rows + bias


class _Trace(NamedTuple):
    """A forward pass, as its derivatives need it."""

    cell: Cell
    arguments: list[Any]
    records: list[Record]

    def save(self, ctx: Any, *more: Tensor | None) -> None:
        """Through autograd, which frees the tensors and notices if one is overwritten."""
        ctx.cell, ctx.count = self.cell, len(self.arguments)
        kept = (tensor for source, saved in self.records for tensor in (source, *saved))
        ctx.save_for_backward(*self.arguments, *kept, *more)
        ctx.set_materialize_grads(False)

    @classmethod
    def load(cls, ctx: Any) -> tuple["_Trace", list[Any]]:
        tensors = iter(ctx.saved_tensors)
        arguments = [next(tensors) for _ in range(ctx.count)]
        records = [Record(next(tensors), [next(tensors) for _ in s.saved]) for s in ctx.cell]
        return cls(ctx.cell, arguments, records), list(tensors)

    def start_pass(self) -> Pass:
        return Pass(self.cell, Arguments.of(self.cell, self.arguments))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, *arguments: Tensor) -> tuple[Tensor, ...]:
        results, records = Pass(cell, Arguments.of(cell, arguments)).forward(keep=True)
        _Trace(cell, list(arguments), records).save(ctx)
        ctx.products = partial(_products, weakref.proxy(ctx))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        trace, _ = _Trace.load(ctx)
        if _batched(grads):
            return None, *_unrolled_adjoint(trace.cell, trace.arguments, grads)
        if not torch.is_grad_enabled():
            return None, *trace.start_pass().adjoint(trace.records, grads, ctx.needs_input_grad[1:])
        # Two nodes, so that autograd skips the slow one in a Gauss-Newton product.
        values = _Adjoint.apply(trace, ctx.needs_input_grad[1:], *grads)
        zeros = _AdjointCurvature.apply(trace, grads, *trace.arguments)
        return None, *(v if v is None else v + z for v, z in zip(values, zeros, strict=True))


class _Adjoint(torch.autograd.Function):
    """The backward pass as a function of the gradients. Its own backward is the tangent pass."""

    @staticmethod
    def forward(ctx: Any, trace: _Trace, wanted: Sequence[bool], *grads: Any) -> tuple[Any, ...]:
        trace.save(ctx, *grads)
        if all(g is None or (g.is_cpu and not g.count_nonzero()) for g in grads):
            # A Jacobian asks only for this node's backward pass, and sends zeros to get it.
            pairs = zip(trace.arguments, wanted, strict=True)
            return tuple(torch.zeros_like(a) if want else None for a, want in pairs)
        return tuple(trace.start_pass().adjoint(trace.records, grads, wanted))

    @staticmethod
    def backward(ctx: Any, *changes: Any) -> tuple[Tensor | None, ...]:
        trace, grads = _Trace.load(ctx)
        if torch.is_grad_enabled() or _batched(changes):
            return None, None, *_unrolled_second(trace, grads, changes)[len(changes) :]
        wanted = ctx.needs_input_grad[2:]
        d = Arguments.of(trace.cell, changes)
        results = trace.start_pass().tangent(trace.records, d, output=wanted[0])
        return None, None, *(r if want else None for r, want in zip(results, wanted, strict=True))


class _AdjointCurvature(torch.autograd.Function):
    """Zero, with the backward pass's derivative in the scan's arguments."""

    @staticmethod
    def forward(ctx: Any, trace: _Trace, grads: Sequence[Any], *arguments: Any) -> tuple[Any, ...]:
        trace.save(ctx, *grads)
        return tuple(a if a is None else a.new_zeros(()).expand(a.shape) for a in arguments)

    @staticmethod
    def backward(ctx: Any, *changes: Any) -> tuple[Tensor | None, ...]:
        return None, None, *_unrolled_second(*_Trace.load(ctx), changes)[: len(changes)]


def _products(ctx: Any, grads: Sequence[Tensor | None]) -> list[Product]:
    trace, _ = _Trace.load(ctx)
    backward = trace.start_pass()
    with torch.no_grad():
        _, deltas = backward.deltas(trace.records, grads)
    return [
        product
        for w, delta, record in zip(backward.weights, deltas, trace.records, strict=True)
        for product in (
            Product(w.input, w.input_bias, backward.x, delta.input),
            Product(w.recurrent, w.recurrent_bias, record.source, delta.recurrent),
        )
    ]


def _batched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether vmap has wrapped these, which leaves them no memory of their own."""
    return any(t is not None and not torch._C._has_storage(t) for t in tensors)


def _unrolled_adjoint(cell: Cell, arguments: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        arguments = _aliases(arguments)
        results = unrolled(cell, Arguments.of(cell, arguments))
    return _pull_back(results, arguments, grads, differentiable)


def _unrolled_second(trace: _Trace, grads: Sequence[Any], changes: Sequence[Any]) -> list[Any]:
    """The backward pass's own backward, for the arguments and then for the gradients."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        arguments, grads = _aliases(trace.arguments), _aliases(grads)
        first = _unrolled_adjoint(trace.cell, arguments, grads)
    return _pull_back(first, [*arguments, *grads], changes, differentiable)


def _aliases(tensors: Sequence[Any]) -> list[Any]:
    """Derivatives in these are partial, even where one tensor was computed from another."""
    return [t if t is None else t.view_as(t) for t in tensors]


def _pull_back(
    outputs: Sequence[Any], inputs: Sequence[Any], grads: Sequence[Any], differentiable: bool
) -> list[Any]:
    """torch.autograd.grad, where anything may be None or constant."""
    live = [(y, g) for y, g in zip(outputs, grads, strict=True) if _varies(y) and g is not None]
    if not live:
        return [None] * len(inputs)
    outputs, grads = zip(*live, strict=True)
    varying = [x for x in inputs if _varies(x)]
    found = torch.autograd.grad(
        outputs, varying, grads, retain_graph=True, create_graph=differentiable, allow_unused=True
    )
    results = iter(found)
    return [next(results) if _varies(x) else None for x in inputs]


def _varies(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
