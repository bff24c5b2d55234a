import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from ravine import Objective, optim
from ravine.curvature import GGN, Hessian
from ravine.curvature.problem import Problem
from tests.curvature.zoo import perceptron, supervised

WEIGHTS = torch.tensor([1, 5, 0.3], dtype=torch.float64)
CLASSES = torch.tensor([-100, -100, 0, 1, 1, -100, 2, 2, 1, 0, 0, 2])
NUMBERS = torch.linspace(0.1, 0.9, 36, dtype=torch.float64).view(12, 3)
SHARES = NUMBERS / NUMBERS.sum(1, keepdim=True)
SIZES = [2, 3, 7]  # every class of the first batch is ignored

LOSSES = {
    "ignored targets": (nn.CrossEntropyLoss(), CLASSES),
    "class weights": (nn.CrossEntropyLoss(WEIGHTS), CLASSES),
    "smoothed": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), CLASSES),
    "summed": (nn.CrossEntropyLoss(WEIGHTS, reduction="sum"), CLASSES),
    "probabilities": (nn.CrossEntropyLoss(WEIGHTS), SHARES),
    "in a function": (lambda z, y: F.nll_loss(z.log_softmax(1), y, WEIGHTS), CLASSES),
    "squares": (F.mse_loss, NUMBERS),
    "summed squares": (nn.MSELoss(reduction="sum"), NUMBERS),
    "masked": (lambda z, y: F.mse_loss(z[y > 0.2], y[y > 0.2]), NUMBERS),
    "binary": (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), NUMBERS),
    "divergence": (lambda z, y: F.kl_div(z.log_softmax(1), y, reduction="batchmean"), SHARES),
    "custom": (lambda z, y: (z - y).cosh().mean(), NUMBERS),
}


@pytest.fixture
def net_and_x():
    torch.manual_seed(0)
    return perceptron(2, 4, 3).double(), torch.randn(12, 2, dtype=torch.float64)


def assert_same(objective, closure, params):
    split, joined = Problem(objective, params), Problem(closure, params)
    assert float(objective()) == pytest.approx(joined.value) == split.value
    torch.testing.assert_close(split.gradient, joined.gradient)
    v = torch.randn_like(joined.gradient)
    for operator in GGN, Hessian:
        torch.testing.assert_close(operator(objective, params) @ v, operator(closure, params) @ v)


@pytest.mark.parametrize("name", LOSSES)
def test_uneven_batches_equal_the_joined_batch(net_and_x, name):
    (net, x), (loss_fn, y) = net_and_x, LOSSES[name]
    objective = Objective(net, loss_fn, zip(x.split(SIZES), y.split(SIZES), strict=True))
    assert_same(objective, supervised(lambda: net(x), loss_fn, y), list(net.parameters()))


def test_weight_gives_the_shares_of_a_loss_it_cannot_read(net_and_x):
    net, x = net_and_x

    def loss_fn(z, y):
        return (y * z.square()).sum() / y.sum()

    batches = list(zip(x.split(SIZES), NUMBERS.split(SIZES), strict=True))
    objective = Objective(net, loss_fn, batches, weight=lambda x, y: y.sum())
    assert_same(objective, supervised(lambda: net(x), loss_fn, NUMBERS), list(net.parameters()))


def test_a_shuffling_loader_is_one_objective(net_and_x):
    net, x = net_and_x
    objective = Objective(net, F.mse_loss, DataLoader(TensorDataset(x, NUMBERS), 5, shuffle=True))
    assert_same(objective, supervised(lambda: net(x), F.mse_loss, NUMBERS), list(net.parameters()))


def test_a_step_holds_one_batch_at_a_time(net_and_x):
    net, x = net_and_x
    alive, counts = [], []

    def model(x):
        counts.append(sum(each() is not None for each in alive))
        outputs = net(x)
        alive.append(weakref.ref(outputs))
        return outputs

    batches = list(zip(x.split(2), NUMBERS.split(2), strict=True))
    optim.HessianFree(net.parameters()).step(Objective(model, F.mse_loss, batches))
    assert len(counts) > 20 and max(counts) == 0


def test_mistakes_get_a_message_that_names_them(net_and_x):
    net, x = net_and_x
    with pytest.raises(ValueError, match="no batch"):
        Objective(net, F.mse_loss, [])()
    with pytest.raises(ValueError, match="no batch with a target"):
        Objective(net, F.cross_entropy, [(x[:2], CLASSES[:2])])()
    with pytest.raises(ValueError, match=r"pair \(x, y\)"):
        Objective(net, F.mse_loss, (x, NUMBERS))()
