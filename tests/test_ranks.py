"""Two real ranks, with uneven shards, against one process."""

import itertools
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector
from torch.utils.data import Subset, TensorDataset

import ravine
from ravine import optim, ranks, text
from ravine.training import Interrupted
from tests.ranks import run_on_ranks
from tests.text.conftest import sentences

EXACT = {
    "hf": lambda params: optim.HessianFree(params, preconditioner=None, max_cg_iterations=8),
    "hessian": lambda params: optim.HessianFree(params, "hessian", None, max_cg_iterations=8),
    "lm": optim.LevenbergMarquardt,
    "lbfgs": lambda params: optim.LBFGS(params, max_iter=3),
    "cg": optim.ConjugateGradient,
    "newton": optim.Newton,
}
SAMPLED = {"kronecker": optim.HessianFree, "diagonal-newton": optim.DiagonalNewton}
SHARDS = {"uneven": ([7, 20], [14]), "one empty": ([41], [])}


def problem():
    torch.manual_seed(0)
    x = torch.randn(41, 3).double()
    y = (x[:, 0] > x[:, 1]).long() + (x[:, 2] > 0)
    y[::5] = -100
    torch.manual_seed(ranks.index())  # the ranks start apart, and must take rank 0's weights
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double(), x, y


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def stepped(name, shards):
    model, x, y = problem()
    sizes = [*shards[0], *shards[1]]
    batches = list(zip(x.split(sizes), y.split(sizes), strict=True))
    if ranks.count() > 1:
        batches = batches[len(shards[0]) :] if ranks.index() else batches[: len(shards[0])]
    objective = ravine.Objective(model, nn.CrossEntropyLoss(), batches)
    optimizer = (EXACT | SAMPLED)[name](model.parameters())
    for _ in range(3 if name in EXACT else 25):
        optimizer.step(objective)
    return weights(model), float(objective())


def fitted(name, **more):
    model, x, y = problem()
    loss = nn.CrossEntropyLoss(reduction="sum" if name == "sum" else "mean")
    options = {"loss_fn": loss, "data": (x, y), "validation": (x, y), "seed": 3, "steps": 12}
    options |= (
        {"optimizer": "nesterov", "batch_size": 10}
        if name != "lm"
        else {"optimizer": "lm", "steps": 3}
    )
    if name == "forward":
        options |= {"loss_fn": None, "forward": lambda batch: model(batch[0]).square().mean()}
    if name == "ddp":
        options["data"] = x[:40], y[:40].clamp(min=0)
        model = DistributedDataParallel(model) if ranks.count() > 1 else model
    if name != "ddp":
        options["data"] = x, y.clamp(min=0)  # the last batch has one row, and a rank has none
    history = ravine.fit(model, **options | more)
    return weights(model), history.loss, history.validation[-1].loss


def seen(data, **budget):
    batches, w = [], torch.zeros(1, requires_grad=True)
    history = ravine.fit(w, forward=lambda b: batches.append(b) or w.sum(), data=data, **budget)
    return batches, history.steps


def broken_and_resumed(train, folder):
    def interrupt(history):
        if history.steps == 6 and ranks.index() == 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        train(checkpoint=folder / "run", callback=interrupt)
    return train(checkpoint=folder / "run")


def everything(folder):
    found = {(name, key): stepped(name, SHARDS[key]) for name, key in CASES}
    found |= {name: fitted(name) for name in FITS}
    if ranks.count() == 1:
        return found
    found["seconds"] = seen(None, seconds=0.05)[1]
    found["sampler"] = seen(torch.rand, steps=1, batch_size=5, seed=0)[0][0]
    found["dataset"] = seen(
        Subset(TensorDataset(torch.arange(9)), range(9)), epochs=1, batch_size=4
    )[0]
    found["iterator"] = seen(itertools.repeat(0, 3 + ranks.index()), steps=9)[1]
    found["resumed"] = broken_and_resumed(lambda **more: fitted("plain", **more), folder)
    model = text.train(folder / "corpus.txt", folder / "model", steps=40, size=32)
    return found | {"text": (weights(model.network), model.score(sentences(9, 1)).nats_per_token)}


CASES = [
    *itertools.product(EXACT | SAMPLED, ["uneven"]),
    ("kronecker", "one empty"),
    ("lm", "one empty"),
]
FITS = "plain", "sum", "forward", "ddp", "lm"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks")
    (path / "corpus.txt").write_text(sentences(300))
    return path


@pytest.fixture(scope="module")
def results(folder):
    return everything(folder), *run_on_ranks(everything, folder)


@pytest.mark.parametrize("case", [*CASES, *FITS], ids=str)
def test_ranks_agree_and_match_one_process(results, case):
    alone, first, second = (each[case] for each in results)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    if case[0] in SAMPLED:
        assert first[1] < max(2 * alone[1], 0.01)
    else:
        torch.testing.assert_close(first, alone, rtol=1e-7, atol=1e-9)


def test_fit_shares_out_every_form_of_data(results):
    _, first, second = results
    assert first["seconds"] == second["seconds"] and first["iterator"] == second["iterator"] == 3
    assert len(torch.cat([first["sampler"], second["sampler"]]).unique()) == 5
    assert torch.cat(
        [rows for (rows,) in first["dataset"] + second["dataset"]]
    ).unique().tolist() == list(range(9))


def test_a_break_on_one_rank_resumes_exactly(results):
    for rank in results[1:]:
        torch.testing.assert_close(rank["resumed"], rank["plain"], rtol=0, atol=0)


def test_text_trains_one_model(results, folder):
    _, first, second = results
    saved = weights(text.load(folder / "model").network)
    assert torch.equal(first["text"][0], second["text"][0]) and torch.equal(first["text"][0], saved)
    assert first["text"][1] < 1


def die_in_mid_run(path):
    ravine.training.run._CHECKPOINT_SECONDS = 0

    def die(history):
        if history.steps == 6 and ranks.index() == 1:
            os._exit(9)

    fitted("plain", checkpoint=path, callback=die)


def test_a_rank_that_dies_is_an_error_and_the_run_resumes(results, tmp_path):
    folder = tmp_path / "meeting"
    code = (
        "import sys, torch.distributed as d, ravine.training, tests.test_ranks as t;"
        "d.init_process_group('gloo', sys.argv[1], world_size=2, rank=int(sys.argv[2]));"
        "t.die_in_mid_run(sys.argv[3])"
    )
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stderr": subprocess.PIPE}
    commands = (
        [sys.executable, "-c", code, folder.as_uri(), rank, tmp_path / "run"] for rank in "01"
    )
    processes = [subprocess.Popen(command, **options) for command in commands]
    errors = [process.communicate(timeout=300)[1].decode() for process in processes]
    assert "ConnectionError: rank 0 has lost another rank" in errors[0]
    resumed = fitted("plain", checkpoint=tmp_path / "run")  # on one process, this time
    torch.testing.assert_close(resumed, results[0]["plain"], rtol=1e-7, atol=1e-9)
