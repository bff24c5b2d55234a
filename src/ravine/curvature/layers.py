"""Finding each weight's inputs and output gradients in a graph.

Wherever y = Wa + b, the gradient of W is Σ δaᵀ over rows, with δ the gradient of y. These (a, δ)
pairs give Kronecker factors, diagonals and, where rows are independent, the whole Jacobian.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn import functional

from ravine.curvature import graph
from ravine.curvature.graph import Node, Root
from ravine.curvature.parameters import Parameters


@dataclass
class Use:
    """One use of a weight. Its gradient is deltasᵀ·inputs, and the bias's is Σ deltas."""

    weight: int  # an index into the parameters
    bias: int | None
    inputs: Tensor  # (rows, in), or (rows,) token ids that stand for one-hot rows
    deltas: Tensor  # (rows, out)
    transposed: bool = False  # the weight is stored as (in, out), and otherwise as (out, in...)


def matrix_shape(weight: Tensor) -> tuple[int, int]:
    """A weight's stored shape as a matrix: a kernel's channels and taps make up one row."""
    rows = len(weight) if weight.ndim > 1 else 1
    return rows, weight.numel() // rows


def find_uses(
    roots: Sequence[Root], cotangents: Sequence[Tensor], params: Parameters
) -> tuple[list[Use], dict[int, Tensor]]:
    """Run one backward pass, and return the uses of weights that it passed through.

    Uses added by `autograd.grad(create_graph=True)` are found too. Also returns, by index, the
    gradients of the parameters that the graph reads but no use covers.
    """
    reader = _Reader(params)
    nodes = graph.nodes(roots)
    sites = [(node, read) for node in nodes for read in reader.sites(node)]
    slots = [GradientEdge(node, i) for node, _ in sites for i in range(len(node._input_metadata))]
    others = [i for i in map(reader.index, nodes) if i is not None and i not in reader.covered]
    wanted: list = [*slots, *(params[i] for i in others)]
    if not wanted:
        return [], {}
    found = iter(torch.autograd.grad(roots, wanted, cotangents, True, allow_unused=True))  # type: ignore[arg-type]
    uses: list[Use] = []
    with torch.no_grad():
        for node, read in sites:
            deltas = [next(found) for _ in node._input_metadata]
            if any(delta is not None for delta in deltas):
                uses.extend(read(*deltas))
    return uses, {i: g.to_dense() for i, g in zip(others, found, strict=True) if g is not None}


class _Reader:
    """Knows the operations that multiply by a weight."""

    def __init__(self, params: Parameters) -> None:
        self.params = params
        self._indices = {id(p): i for i, p in enumerate(params)}
        self.covered: set[int | None] = set()

    def index(self, node: Node) -> int | None:
        return self._indices.get(id(graph.leaf(node)))

    def sites(self, node: Node) -> Iterator[Callable[..., list[Use]]]:
        """For each weight that the node multiplies by, a function from its δ to the uses."""
        kind, sources = graph.kind(node), [source for source, _ in node.next_functions]
        if hasattr(node, "products"):
            self.covered.update(self._weight(source)[0] for source in sources[1:])
            yield partial(self._scan, node)
        elif kind in ("Mm", "Addmm"):
            bias = sources[0] if kind == "Addmm" else None
            yield from self._site(_right_factor, node, sources[-1], bias)
            yield from self._site(_left_factor, node, sources[-2])
        elif kind == "Mv":
            yield from self._site(_vector_factor, node, sources[1])
        elif kind == "Embedding":
            yield from self._site(_embedding, node, sources[0])
        elif kind == "Convolution" and node._saved_groups == 1:
            bias = None if node._saved_transposed else sources[2]
            yield from self._site(_convolution, node, sources[1], bias)

    def _site(
        self, read: Callable[..., tuple[Tensor, Tensor, bool]], node: Node, source: Node,
        bias_source: Node = None,
    ) -> Iterator[Callable[..., list[Use]]]:  # fmt: skip
        weight, flipped = self._weight(source)
        if weight is None:
            return
        bias, _ = self._weight(bias_source)
        width = node._input_metadata[0].shape[1:2]
        if bias is not None and list(self.params[bias].shape) != list(width):
            bias = None
        self.covered |= {weight, bias}

        def uses(delta: Tensor) -> list[Use]:
            inputs, deltas, transposed = read(node, delta)
            return [Use(weight, bias, inputs.detach(), deltas.detach(), transposed != flipped)]

        yield uses

    def _weight(self, node: Node) -> tuple[int | None, bool]:
        """The parameter behind any transposes and casts, and whether it is transposed."""
        flipped = False
        while True:
            kind = graph.kind(node)
            if kind in ("T", "Transpose", "Permute") and _swaps_two_axes(node):
                flipped = not flipped
            elif kind not in ("ToCopy", "Clone"):
                return self.index(node), flipped
            node = node.next_functions[0][0]

    def _scan(self, node: Node, *gradients: Tensor | None) -> list[Use]:
        uses = []
        for product in node.products(gradients):
            weight, flipped = self._parameter(product.weight)
            if weight is not None:
                inputs, deltas = product.inputs.detach().flatten(0, 1), product.deltas.flatten(0, 1)
                uses.append(Use(weight, self._parameter(product.bias)[0], inputs, deltas, flipped))
        return uses

    def _parameter(self, tensor: Tensor | None) -> tuple[int | None, bool]:
        if tensor is None or not tensor.requires_grad:
            return None, False
        return self._weight(graph.edge(tensor)[0])


def _swaps_two_axes(node: Node) -> bool:
    if len(node._input_metadata[0].shape) != 2:
        return False
    if graph.kind(node) == "Permute":
        return node._saved_dims[0] % 2 == 1
    return graph.kind(node) == "T" or (node._saved_dim0 - node._saved_dim1) % 2 == 1


def _right_factor(node: Node, delta: Tensor) -> tuple[Tensor, Tensor, bool]:
    if graph.kind(node) == "Mm":
        return node._saved_self, delta, True
    alpha = node._saved_alpha
    return node._saved_mat1 if alpha == 1 else alpha * node._saved_mat1, delta, True


def _left_factor(node: Node, delta: Tensor) -> tuple[Tensor, Tensor, bool]:
    return node._saved_mat2.T, delta.T * getattr(node, "_saved_alpha", 1), False


def _vector_factor(node: Node, delta: Tensor) -> tuple[Tensor, Tensor, bool]:
    return node._saved_self, delta[:, None], False


def _embedding(node: Node, delta: Tensor) -> tuple[Tensor, Tensor, bool]:
    ids, deltas = node._saved_indices.reshape(-1).long(), delta.reshape(-1, delta.shape[-1])
    if node._saved_padding_idx < 2**63:  # "none" is −1, stored unsigned
        deltas = deltas * (ids != node._saved_padding_idx)[:, None]
    return ids, deltas, True


def _convolution(node: Node, delta: Tensor) -> tuple[Tensor, Tensor, bool]:
    """A row for each position: the patch under the kernel, and the channels that it makes."""
    image, channels = node._saved_input, delta
    if node._saved_transposed:  # the gradient of an ordinary convolution, with the roles swapped
        image, channels = channels, image
    patches = functional.pad(image, [side for p in node._saved_padding[::-1] for side in (p, p)])
    geometry = zip(
        node._saved_weight.shape[2:], node._saved_stride, node._saved_dilation, strict=True
    )
    for axis, (taps, stride, dilation) in enumerate(geometry, start=2):
        patches = patches.unfold(axis, dilation * (taps - 1) + 1, stride)[..., ::dilation]
        patches = patches.narrow(axis, 0, channels.shape[axis])
    deltas = channels.movedim(1, -1).flatten(0, -2)
    return patches.movedim(1, image.ndim - 1).reshape(len(deltas), -1), deltas, False
