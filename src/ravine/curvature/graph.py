"""Reading autograd's graph."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

Node = Any  # torch's node classes are generated, each with its own saved values
Edge = tuple[Node, int]  # a node, and which of its operation's results is meant
Root = Tensor | GradientEdge


def edge(root: Root) -> Edge:
    found = root if isinstance(root, GradientEdge) else get_gradient_edge(root)
    return found.node, found.output_nr


def shape(of: Edge) -> tuple[int, ...]:
    return tuple(of[0]._input_metadata[of[1]].shape)


def edges(roots: Iterable[Root], stop: Collection[Edge] = ()) -> Iterator[Edge]:
    """Every edge under the roots, once for each use, not looking past those in `stop`."""
    pending = [edge(root) for root in roots]
    seen = set()
    while pending:
        yield (current := pending.pop())
        node = current[0]
        if node not in seen and current not in stop:
            seen.add(node)
            pending.extend(each for each in node.next_functions if each[0] is not None)


def nodes(roots: Iterable[Root]) -> list[Node]:
    """Every node under the roots, in an order that is the same for graphs built alike."""
    return list(dict.fromkeys(node for node, _ in edges(roots)))


def reached(loss: Tensor, outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The outputs that the loss reads, other than through one another."""
    live = {edge(output): output for output in outputs if output.requires_grad}
    found = set(edges([loss], stop=live)) if loss.requires_grad else set()
    return tuple(output for key, output in live.items() if key in found)


def leaf(node: Node) -> Tensor | None:
    """The leaf tensor that a node stands for, if it does."""
    return getattr(node, "variable", None)


def kind(node: Node) -> str:
    """The operation's name: "Addmm" for AddmmBackward0."""
    return type(node).__name__.rstrip("0123456789").removesuffix("Backward")
