"""Jacobian products for a plain stack of linear layers and activations, without autograd."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ravine.curvature import graph
from ravine.curvature.graph import Node, Root
from ravine.curvature.parameters import Parameters
from ravine.linalg import matmul

_ELEMENTWISE = {"Sigmoid", "Tanh", "Relu", "LeakyRelu", "Gelu", "Silu", "Elu", "Softplus", "Mish"}
_ELEMENTWISE |= {"Hardtanh", "Sin", "Cos", "Exp"}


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
        left = self.inputs.new_empty(rows, width + 1 + (0 if self.first else width))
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
    """The same products as `Jacobian`, in three matrix products a layer and little else."""

    def __init__(self, layers: list[_Layer], params: Parameters) -> None:
        self.layers, self.params = layers, params

    @classmethod
    def find(cls, roots: Sequence[Root], params: Parameters) -> "Chain | None":
        """The chain under the roots, if that is all there is."""
        if len(roots) != 1:
            return None
        indices = {id(p): i for i, p in enumerate(params) if p.dtype == params.dtype}
        layers: list[_Layer] = []
        node, _ = graph.edge(roots[0])
        while node is not None:
            activation = node if graph.kind(node) in _ELEMENTWISE else None
            node = node if activation is None else node.next_functions[0][0]
            layer = _read_layer(node, activation, indices, params)
            if layer is None:
                return None
            layers.append(layer)
            node = node.next_functions[-2][0]
        return cls(layers[::-1], params)

    def push(self, vector: Tensor) -> list[Tensor]:
        parts = self.params.split(vector)
        change, slope = vector, None
        for layer in self.layers:
            width = layer.inputs.shape[1]
            layer.right[:width] = parts[layer.weight].T
            if layer.bias is not None:
                layer.right[width] = parts[layer.bias]
            if slope is not None:
                torch.mul(change, slope, out=layer.left[:, width + 1 :])
            elif not layer.first:
                layer.left[:, width + 1 :] = change
            change, slope = matmul(layer.left, layer.right), layer.slope
        return [change if slope is None else change.mul_(slope)]

    def pull(self, cotangents: Sequence[Tensor]) -> Tensor:
        result = self.params.zeros()
        parts, delta = self.params.split(result), cotangents[0]
        for layer in reversed(self.layers):
            if layer.slope is not None:
                delta = delta * layer.slope if delta is cotangents[0] else delta.mul_(layer.slope)
            parts[layer.weight] += matmul(delta.T, layer.inputs)
            if layer.bias is not None:
                parts[layer.bias] += delta.sum(0)
            if not layer.first:
                delta = matmul(delta, layer.matrix)
        return result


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
    if inputs.layout != torch.strided:
        return None
    slope = None
    if activation is not None:
        with torch.no_grad():
            slope = activation(inputs.new_ones(len(inputs), len(params[weight])))
    return _Layer(inputs, params[weight].detach(), weight, bias, slope, below is None)
