"""Every row of a Jacobian, from as few backward passes as its structure allows.

Where examples are independent, one pass gives a row for each of them: a weight's part of row i is
Σ δ ⊗ a over the layer rows that belong to example i. That is a guess about the graph, so it is
checked against a true vector-Jacobian product. Parameters that fail get a pass for each row or
each column, which is always right.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ravine.curvature import graph
from ravine.curvature.broadcasts import find_broadcasts
from ravine.curvature.jacobian import Jacobian, check_custom_functions
from ravine.curvature.layers import Use, find_uses, matrix_shape
from ravine.curvature.outer import Outer, require_memory
from ravine.curvature.parameters import Parameters
from ravine.curvature.whitening import Block

FEW = 12  # so many passes cost less than a search for structure


@dataclass
class Rows:
    """Some rows of a block's Jacobian, by parameter. A missing parameter has zeros."""

    elements: Tensor  # which elements of the flattened block they are for
    parts: dict[int, Outer]


def find_rows(block: Block, params: Parameters) -> list[Rows]:
    """All rows of LᵀJ for one block."""
    size = block.scale.numel()
    generator = torch.Generator(params.device).manual_seed(0)
    probe = torch.randn(size, generator=generator, dtype=params.dtype, device=params.device)
    found = params.grad([block.root], [block.colour(probe)])
    truth = params.join(found)
    if not truth.isfinite().all():
        raise ValueError("the loss is finite, but its gradient holds NaN or infinity")

    def cost(wrong: Sequence[int]) -> int:
        return min(size, sum(params.sizes[i] for i in wrong))

    best = [Rows(torch.arange(size, device=params.device), {})]
    wrong = [i for i, part in enumerate(found) if part is not None]
    for guess in _guesses(block, params, cost(wrong)) if cost(wrong) > FEW else ():
        failed = _failures(guess, probe, truth, block, params)
        if cost(failed) < cost(wrong):
            best, wrong = guess, failed
        if cost(wrong) <= FEW:
            break
    if wrong:
        exact = exact_jacobian(block, Parameters([params[i] for i in wrong])).to(params.dtype)
        for rows in best:
            columns = exact[rows.elements].split([params.sizes[i] for i in wrong], 1)
            rows.parts |= zip(wrong, map(Outer.of, columns), strict=True)
    return best


def exact_jacobian(block: Block, params: Parameters) -> Tensor:
    """LᵀJ, from a pass for each row or for each column, whichever are fewer."""
    size, zeros = block.scale.numel(), params.zeros()
    require_memory(3 * size * params.size, zeros)
    if params.size < size:
        try:
            check_custom_functions([block.root])
            jacobian = Jacobian([block.root], params)
            columns = [block.whiten(jacobian.push(unit)[0]) for unit in _units(params.size, zeros)]
            return torch.stack(columns, 1)
        except ValueError:
            pass  # columns need a backward pass that can be differentiated, and rows do not
    pulled = (params.grad([block.root], [block.colour(unit)]) for unit in _units(size, zeros))
    return torch.stack([params.join(parts) for parts in pulled])


def _units(size: int, like: Tensor) -> Iterator[Tensor]:
    for index in range(size):
        unit = like.new_zeros(size)
        unit[index] = 1
        yield unit


def _guesses(block: Block, params: Parameters, most_passes: int) -> Iterator[list[Rows]]:
    """For each layout: its examples in the layers' order, and then in any order."""
    for layout in _layouts(block):
        if len(layout) >= most_passes:
            continue
        count, passes = layout.shape[1], [_uses(block, params, row, 1.0) for row in layout]
        if not any(passes):
            return
        yield [
            Rows(row, _parts([(use, _in_order(use, count)) for use in uses], params))
            for row, uses in zip(layout, passes, strict=True)
        ]
        labels = torch.arange(1, count + 1, dtype=params.dtype, device=params.device)
        guess = []
        for row, uses in zip(layout, passes, strict=True):
            pairs = zip(uses, _uses(block, params, row, labels), strict=True)
            guess.append(Rows(row, _parts([(a, _traced(a, b, count)) for a, b in pairs], params)))
        yield guess


def _layouts(block: Block) -> Iterator[Tensor]:
    """Ways to arrange the block's elements as (passes, examples), the likeliest first."""
    size, shape = block.scale.numel(), block.scale.shape
    elements = torch.arange(size, device=block.scale.device).view(shape or (1,))
    products = (n for n, _ in graph.edges([block.root]) if graph.kind(n) in ("Mm", "Addmm"))
    count = next((node._input_metadata[0].shape[0] for node in products), 0)

    def candidates() -> Iterator[Tensor]:
        if count and size % count == 0:
            for axis in reversed(range(len(shape))):
                if shape[axis] * count == size:
                    yield elements.movedim(axis, 0).reshape(-1, count)
            yield from (elements.view(count, -1).T, elements.view(-1, count))
        for axis in range(min(elements.ndim, 2)):
            yield elements.movedim(axis, -1).reshape(-1, elements.shape[axis])

    tried: list[Tensor] = []
    for layout in candidates():
        if not any(layout.equal(other) for other in tried):
            tried.append(layout)
            yield layout


def _uses(block: Block, params: Parameters, elements: Tensor, values: float | Tensor) -> list[Use]:
    """One backward pass from some of the block's elements."""
    flat = torch.zeros(block.scale.numel(), dtype=params.dtype, device=params.device)
    flat[elements] = values
    cotangent = block.colour(flat)
    uses, others = find_uses([block.root], [cotangent], params)
    if sum(params.sizes[i] for i in others) > FEW:
        uses += find_broadcasts(block.root, cotangent, params, others)
    return uses


Grouped = tuple[Tensor, Tensor]  # a use's inputs and deltas, as (examples, rows of each, width)


def _in_order(use: Use, count: int) -> Grouped | None:
    if not len(use.deltas) or len(use.deltas) % count:
        return None
    return use.inputs.unflatten(0, (count, -1)), use.deltas.unflatten(0, (count, -1))


def _traced(use: Use, labelled: Use, count: int) -> Grouped | None:
    """Group a use's rows by example, from a second pass that scaled example i by i + 1."""
    plain, scaled = (each.deltas.norm(dim=1) * _norms(each.inputs) for each in (use, labelled))
    live = plain.nonzero()[:, 0]
    labels = scaled[live] / plain[live]
    if not len(live) or not (labels - labels.round()).abs().mean() < 0.05:
        return None
    owners, order = (labels.round().long() - 1).clamp(0, count - 1).sort(stable=True)
    places = torch.arange(len(live), device=live.device) - torch.searchsorted(owners, owners)
    most = int(places.max()) + 1
    require_memory(count * most * (use.inputs[0].numel() + use.deltas.shape[1]), use.deltas)

    def grouped(rows: Tensor) -> Tensor:
        blank = rows.new_zeros(count, most, *rows.shape[1:])
        return blank.index_put_((owners, places), rows[live[order]])

    return grouped(use.inputs), grouped(use.deltas)


def _norms(inputs: Tensor) -> Tensor | float:
    return inputs.norm(dim=1) if inputs.ndim > 1 else 1.0


def _parts(uses: list[tuple[Use, Grouped | None]], params: Parameters) -> dict[int, Outer]:
    terms = defaultdict(list)
    for use, grouped in uses:
        if grouped is None:
            continue
        inputs, deltas = grouped
        if inputs.ndim == 2:  # token ids
            tokens = matrix_shape(params[use.weight])[not use.transposed]
            require_memory(3 * inputs.numel() * tokens, deltas)
            inputs = functional.one_hot(inputs, tokens)
        inputs, deltas = inputs.to(params.dtype), deltas.to(params.dtype)
        terms[use.weight].append(Outer(inputs, deltas) if use.transposed else Outer(deltas, inputs))
        if use.bias is not None:
            terms[use.bias].append(Outer.of(deltas.sum(1) if deltas.shape[1] > 1 else deltas[:, 0]))
    return {index: Outer.sum(each) for index, each in terms.items()}


def _failures(
    guess: list[Rows], probe: Tensor, truth: Tensor, block: Block, params: Parameters
) -> list[int]:
    """The parameters for which the rows do not reproduce Jᵀ·probe."""
    error = -truth
    parts = error.split_with_sizes(params.sizes)
    for rows in guess:
        weights = probe[rows.elements]
        for index, outer in rows.parts.items():
            parts[index].add_(outer.pull(weights))
    sizes = truth.abs()
    tolerance = (sizes + sizes.mean()) * torch.finfo(block.scale.dtype).eps ** 0.5
    passed = error.abs() <= tolerance
    if passed.all():
        return []
    return [i for i, part in enumerate(passed.split_with_sizes(params.sizes)) if not part.all()]
