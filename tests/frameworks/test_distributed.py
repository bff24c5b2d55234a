"""First-order optimizers on two ranks, against one process with all the data."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.testing import assert_close

from examples.frameworks import on_ranks as example
from ravine import optim
from tests.optim.first_order.pairs import FULL
from tests.ranks import run_on_ranks


def on_parameters(kind, **options):
    return lambda model: kind(model.parameters(), **options)


OPTIMIZERS = {
    **{name: on_parameters(getattr(optim, name), **options) for name, options in FULL.items()},
    "textbook": on_parameters(optim.NAdam, lr=0.1, textbook=True),
    "keras": on_parameters(optim.keras.Adam, lr=0.1, clipnorm=0.1, epsilon=0.01, decay=0.1),
    "Muon": functools.partial(optim.Muon, lr=0.1),
}
# DDP leaves the parameters plain, so a few optimizers stand for all.
RUNS = [*(("ddp", name) for name in ("Adam", "keras", "Muon")), *(("fsdp", n) for n in OPTIMIZERS)]


def network():
    """Odd sizes give uneven shards, and the last layer leaves one rank with empty ones."""
    torch.manual_seed(0)
    layers = [nn.Conv1d(2, 5, 3), nn.Flatten(), *(nn.Linear(5, 5) for _ in range(3))]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(5, 1)).double()


def train(model, optimizer, rows=slice(None), steps=3):
    x = torch.randn(8, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))[rows]
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x[:, 0, :1].sin()).backward()
        optimizer.step()


def straight_and_resumed(how, make, folder):
    rows = slice(dist.get_rank(), None, 2)
    models = [example.spread(network(), how) for _ in range(2)]
    optimizers = [make(model) for model in models]
    train(models[0], optimizers[0], rows)
    example.save(models[0], optimizers[0], folder)
    example.load(models[1], optimizers[1], folder)
    for model, optimizer in zip(models, optimizers, strict=True):
        train(model, optimizer, rows)
    whole = StateDictOptions(full_state_dict=True)
    return [get_model_state_dict(model, options=whole) for model in models]


def split_by_columns(make):
    """As in tensor parallelism, where a gradient may still have to be summed over the ranks."""
    mesh, model = dist.init_device_mesh("cpu", (2,)), network()[2]
    model.bias = None
    model.weight = nn.Parameter(distribute_tensor(model.weight.detach(), mesh, [Shard(1)]))
    optimizer = make(model.weight)
    for _ in range(3):
        model.weight.grad = DTensor.from_local(GRADIENT / 2, mesh, [Partial()])
        optimizer.step()
    return model.weight.detach().full_tensor()


GRADIENT = torch.arange(25.0, dtype=torch.float64).view(5, 5).cos() + torch.eye(5)
BY_COLUMNS = {"Muon": lambda p: optim.Muon([p], lr=0.1), "Adam": lambda p: optim.Adam([p], lr=0.1)}


def everything(folder):
    results = {}
    for how, name in RUNS:
        results[how, name] = straight_and_resumed(how, OPTIMIZERS[name], folder / f"{how}-{name}")
    results["example"] = [example.main("fsdp", folder / "example") for _ in range(2)]
    return results | {name: split_by_columns(make) for name, make in BY_COLUMNS.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_on_ranks(everything, folder)


def alone(name):
    train(model := network(), OPTIMIZERS[name](model), steps=6)
    return model.state_dict()


@pytest.mark.parametrize(("how", "name"), RUNS)
def test_ranks_match_one_process_and_resume(ranks, how, name):
    for straight, resumed in (results[how, name] for results in ranks):
        assert_close(straight, alone(name), rtol=1e-8, atol=1e-9)
        assert_close(resumed, straight, rtol=1e-9, atol=1e-9)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["NAdam", "Muon"])
def test_one_process_resumes_a_sharded_checkpoint(ranks, folder, name):
    optimizer = OPTIMIZERS[name](model := network())
    example.load(model, optimizer, folder / f"fsdp-{name}")
    train(model, optimizer)
    assert_close(model.state_dict(), alone(name), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", BY_COLUMNS)
def test_a_gradient_divided_otherwise_than_its_parameter(ranks, name):
    optimizer = BY_COLUMNS[name](weight := network()[2].weight)
    weight.grad = GRADIENT
    for _ in range(3):
        optimizer.step()
    assert_close(ranks[1][name], weight)


def test_the_example_learns_and_resumes(ranks):
    first, second = ranks[0]["example"]
    assert second < first < 0.1
