"""Jacobian products for a stack of linear layers and activations, without autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ravine.curvature import graph
from ravine.curvature.graph import Edge, Node, Root
from ravine.curvature.jacobian import Jacobian
from ravine.curvature.parameters import Parameters
from ravine.linalg import empty, matmul

_ELEMENTWISE = {"Sigmoid", "Tanh", "Relu", "LeakyRelu", "Gelu", "Silu", "Elu", "Softplus", "Mish"}
_ELEMENTWISE |= {"Hardtanh", "Sin", "Cos", "Exp"}
_VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}


@dataclass
class _Layer:
    """f(aWᵀ + b), for the rows a of `inputs`."""

    inputs: Tensor
    matrix: Tensor
    weight: int  # indices into the parameters
    bias: int | None
    slope: Tensor | None  # f′ at each element, or None where there is no activation
    first: bool

    @cached_property
    def left(self) -> Tensor:
        """[a, 1, Δa] and `right`, [ΔWᵀ; Δb; Wᵀ], make the change of aWᵀ + b one product."""
        rows, width = self.inputs.shape
        left = empty((rows, width + 1 + (0 if self.first else width)), self.inputs)
        left[:, :width], left[:, width] = self.inputs, 1
        return left

    @cached_property
    def right(self) -> Tensor:
        width = self.inputs.shape[1]
        right = self.matrix.new_zeros(self.left.shape[1], len(self.matrix))
        if not self.first:
            right[width + 1 :] = self.matrix.T
        return right


class Chain:
    """The same products as `Jacobian`, where the first root ends a stack of layers.

    The stack takes three matrix products a layer and little else. Whatever lies below it, such as
    a recurrent layer under its readout, is left to autograd along with the other roots.
    """

    def __init__(
        self, layers: list[_Layer], below: Edge | None, roots: Sequence[Root], params: Parameters
    ) -> None:
        self.layers, self.params = layers, params
        self.shape, self.others = graph.shape(graph.edge(roots[0])), len(roots) - 1
        rest = [graph.edge(root) for root in roots[1:]]
        if below is not None and below not in rest:
            rest.append(below)
        self.below = None if below is None else rest.index(below)
        self.rest = Jacobian([GradientEdge(*each) for each in rest], params) if rest else None

    @classmethod
    def find(cls, roots: Sequence[Root], params: Parameters) -> "Chain | None":
        """The stack under the first root, if there is one."""
        indices = {id(p): i for i, p in enumerate(params) if p.dtype == params.dtype}
        layers: list[_Layer] = []
        below = _past_views(graph.edge(roots[0]))
        while (node := below[0]) is not None:
            activation = node if graph.kind(node) in _ELEMENTWISE else None
            node = node if activation is None else _past_views(node.next_functions[0])[0]
            layer = _read_layer(node, activation, indices, params)
            if layer is None:
                break
            layers.insert(0, layer)
            below = _past_views(node.next_functions[-2])
        return cls(layers, None if below[0] is None else below, roots, params) if layers else None

    def push(self, vector: Tensor) -> list[Tensor]:
        parts = self.params.split(vector)
        rest = [] if self.rest is None else self.rest.push(vector)
        change, slope = vector if self.below is None else rest[self.below], None
        for layer in self.layers:
            rows, width = layer.inputs.shape
            layer.right[:width] = parts[layer.weight].T
            if layer.bias is not None:
                layer.right[width] = parts[layer.bias]
            if slope is not None:
                factors = change.view(rows, width), slope.view(rows, width)
                torch.mul(*factors, out=layer.left[:, width + 1 :])
            elif not layer.first:
                layer.left[:, width + 1 :] = change.reshape(rows, width)
            change, slope = matmul(layer.left, layer.right), layer.slope
        return [
            (change if slope is None else change.mul_(slope)).view(self.shape),
            *rest[: self.others],
        ]

    def pull(self, cotangents: Sequence[Tensor]) -> Tensor:
        result = self.params.zeros()
        parts, delta, rest = self.params.split(result), cotangents[0], list(cotangents[1:])
        for layer in reversed(self.layers):
            delta = delta.reshape(len(layer.inputs), -1)
            if layer.slope is not None:
                delta = delta * layer.slope if layer is self.layers[-1] else delta.mul_(layer.slope)
            parts[layer.weight] += matmul(delta.T, layer.inputs)
            if layer.bias is not None:
                parts[layer.bias] += delta.sum(0)
            if not layer.first:
                delta = matmul(delta, layer.matrix)
        if self.rest is None:
            return result
        if self.below == len(rest):
            rest.append(delta.view(graph.shape(graph.edge(self.rest.roots[-1]))))
        elif self.below is not None:
            rest[self.below] = delta.view_as(rest[self.below]).add_(rest[self.below])
        return result.add_(self.rest.pull(rest))


def _past_views(edge: Edge) -> Edge:
    """The edge under any changes of shape that keep the elements in order."""
    while graph.kind(edge[0]) in _VIEWS:
        edge = edge[0].next_functions[0]
    return edge


def _read_layer(
    node: Node, activation: Node, indices: dict[int, int], params: Parameters
) -> _Layer | None:
    """The layer, where the node is a `Linear` whose weight and bias are both being trained."""
    kind = graph.kind(node)
    if kind not in ("Mm", "Addmm") or getattr(node, "_saved_alpha", 1) != 1:
        return None
    *others, below, transpose = (source for source, _ in node.next_functions)
    if graph.kind(transpose) != "T" or getattr(node, "_saved_beta", 1) != 1:
        return None
    leaves = [transpose.next_functions[0][0], *others]
    found = [indices.get(id(graph.leaf(leaf)), -1) for leaf in leaves]
    weight, bias = found[0], found[1] if others else None
    if -1 in found or (bias is not None and params[bias].shape != params[weight].shape[:1]):
        return None
    inputs = (node._saved_mat1 if others else node._saved_self).detach()
    if inputs.layout != torch.strided or not inputs.numel():
        return None
    slope = None
    if activation is not None:
        with torch.no_grad():
            slope = activation(inputs.new_ones(graph.shape((activation, 0))))
        slope = slope.reshape(len(inputs), -1).contiguous()
    return _Layer(inputs, params[weight].detach(), weight, bias, slope, below is None)
