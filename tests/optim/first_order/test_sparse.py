"""Sparse gradients, for every rule."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ravine import optim
from tests.optim.first_order.pairs import FULL, Pair, every_rule, parameters


def _sparse_gradient(rows):
    def gradient(p):
        if p.shape[0] != 6:
            return torch.randn_like(p)
        values = torch.randn(len(rows), *p.shape[1:], dtype=p.dtype)
        index = torch.tensor([rows], dtype=torch.long)
        return torch.sparse_coo_tensor(index, values, p.shape, check_invariants=True)

    return gradient


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", {"momentum": 0.9, "nesterov": True}), ("Adagrad", {"lr_decay": 0.1})],
)
def test_sparse_gradients_that_torch_accepts(name, options):
    pair = Pair(name, parameters((6, 4), (3, 4)), lr=0.1, **options)
    for rows in ([1, 1, 3], [0, 3], [], [5, 1]):
        pair.step(1, _sparse_gradient(rows))
    assert_close(pair.params, pair.twins)


@every_rule
def test_sparse_gradients_move_only_their_rows(name):
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 2))
    dense = copy.deepcopy(model)
    dense[0].sparse = False
    start, options = model[0].weight.clone(), FULL[name] | {"weight_decay": 0.1}
    for each, module in [(model, optim), (dense, torch.optim)]:
        optimizer = getattr(module, name)(each.parameters(), **options)
        for _ in range(4):
            optimizer.zero_grad()
            each(torch.tensor([1, 1, 3])).square().sum().backward()
            optimizer.step()
    assert_close(model[0].weight[[1, 3]], dense[0].weight[[1, 3]])
    assert_close(model[1].state_dict(), dense[1].state_dict())
    assert torch.equal(model[0].weight[[0, 2, 4, 5]], start[[0, 2, 4, 5]])


def test_a_gradient_that_is_sparse_in_every_axis():
    p = nn.Parameter(torch.zeros(3, 3))
    optimizer = optim.Adam([p], lr=1)
    for grad in (torch.eye(3), torch.zeros(3, 3)):
        p.grad = grad.to_sparse()
        optimizer.step()
    assert_close(p, -torch.eye(3))


@pytest.mark.parametrize("name", optim.keras.__all__)
def test_keras_rules_move_only_the_touched_rows(name):
    tables = [
        nn.Embedding.from_pretrained(torch.ones(6, 4), False, sparse=s) for s in (True, False)
    ]
    for table in tables:
        optimizer = getattr(optim.keras, name)(table.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.tensor([1, 1, 3])).square().sum().backward()
            optimizer.step()
    assert_close(tables[0].weight, tables[1].weight)
    assert (tables[0].weight != 1).all(1).tolist() == [False, True, False, True, False, False]
