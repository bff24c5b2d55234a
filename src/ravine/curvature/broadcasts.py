"""Uses of parameters that are applied to each row element by element: biases, gains and norms."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ravine.curvature import graph
from ravine.curvature.graph import Node, Root
from ravine.curvature.layers import Use
from ravine.curvature.parameters import Parameters

_BROADCASTING = {"Add", "Sub", "Mul", "Div"}


def find_broadcasts(
    root: Root, cotangent: Tensor, params: Parameters, wanted: Collection[int]
) -> list[Use]:
    """As `find_uses`, for the `wanted` parameters: each is a weight whose δ is always 1."""
    indices = {id(params[i]): i for i in wanted}
    sites = {}
    for node in graph.nodes([root]):
        if graph.kind(node) in _BROADCASTING or graph.kind(node) == "NativeLayerNorm":
            read = [indices.get(id(graph.leaf(source))) for source, _ in node.next_functions]
            if any(index is not None for index in read):
                sites[node] = read
    if not sites:
        return []
    slots: list = [GradientEdge(node, 0) for node in sites]
    deltas = torch.autograd.grad(root, slots, [cotangent], True, allow_unused=True)
    with torch.no_grad():
        found = zip(sites.items(), deltas, strict=True)
        return [
            use
            for (node, read), delta in found
            if delta is not None
            for use in _uses(node, read, delta, params)
        ]


def _uses(node: Node, read: list[int | None], delta: Tensor, params: Parameters) -> Iterator[Use]:
    if graph.kind(node) in _BROADCASTING:
        gradients = node(delta)  # a node called by hand does not sum over what it broadcast
    else:
        normalised = (node._saved_input - node._saved_result1) * node._saved_result2
        gradients = None, delta * normalised, delta
    for index, gradient in zip(read, gradients, strict=True):
        if index is None or gradient is None or gradient.ndim < 1:
            continue
        shape = params[index].squeeze().shape
        if gradient.ndim > len(shape) and gradient.shape[gradient.ndim - len(shape) :] == shape:
            rows = gradient.detach().reshape(-1, shape.numel())
            yield Use(index, None, rows, rows.new_ones(len(rows), 1))
