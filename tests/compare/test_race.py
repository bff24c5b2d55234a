import json
import math
import time

import pytest
import torch
from torch import nn

import ravine
from ravine.compare import PROBLEMS, Entrant, Setup, race, tuning, verdict
from ravine.compare.course import Course
from ravine.compare.results import Run, Standing


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Every reading is a millisecond later, so a race is the same on any machine."""
    now = [0.0]

    def read():
        now[0] += 0.001
        return now[0]

    monkeypatch.setattr(time, "perf_counter", read)
    return now


def stretched():
    """A linear fit with a known answer, too ill-conditioned for gradient descent."""
    x = torch.randn(40, 3).double() * torch.tensor([1, 0.1, 0.01])
    return (
        nn.Linear(3, 1).double(),
        nn.MSELoss(),
        (x, x @ torch.tensor([[1.0], [9], [99]]).double()),
    )


def test_second_order_wins_and_the_code_to_paste_runs():
    results = race(stretched, "sgd,lm,Adam", seconds=1.5)
    best = results.results[0]
    assert [each.optimizer for each in results.results] == ["lm", "adam", "sgd"]
    assert best.loss < 1e-20 and results.recommendation.startswith("Use lm")
    assert not results.within_noise and best.code in str(results)
    assert results.seconds == pytest.approx(1.5, rel=0.2)
    for each in results.results:
        model, loss_fn, data = stretched()
        history = eval(
            each.code, {"ravine": ravine, "model": model, "loss_fn": loss_fn, "data": data}
        )
        assert history.loss[-1] < history.loss[0]


def test_everyone_gets_the_same_starts_time_and_tuning():
    results = race(stretched, ["sgd", "rmsprop", torch.optim.RAdam, "adam"], seconds=2)
    starts = [[run.losses[0] for run in each.runs] for each in results.results]
    assert all(each == starts[0] for each in starts) and len(set(starts[0])) == 3
    for each in results.results:
        assert [r.seconds[-1] for r in each.runs] == pytest.approx(
            [results.run_seconds] * 3, rel=0.1
        )
        assert each.tuning_seconds == pytest.approx(2 * results.run_seconds, rel=0.3)
        assert each.lr == min(each.trials, key=lambda trial: trial[1] or math.inf)[0]


def test_failures_are_reported_and_the_race_goes_on():
    class Broken(torch.optim.SGD):
        def step(self):
            raise RuntimeError("no\nluck")

    field = [Broken, Entrant("sgd", {"lr": 1e3}), "lm", "adam"]
    results = json.loads(race("saddle", field, seconds=0.6).to_json())["results"]
    assert (
        results[0]["optimizer"] == "adam" and [each["loss"] for each in results[1:]] == [None] * 3
    )
    status = {each["optimizer"]: each["status"] for each in results}
    assert status["Broken"] == "cannot run: no luck" and status["sgd, lr=1000.0"] == "diverged"
    assert status["lm"].startswith("cannot run")


def test_an_optimizer_too_slow_for_the_budget_is_left_out(clock):
    def problem():
        model, loss_fn, data = stretched()
        model.weight.register_hook(lambda _: clock.__setitem__(0, clock[0] + slowness[0]))
        return model, loss_fn, data

    slowness = [5.0]
    (newton,) = race(problem, "newton", seconds=1).results
    assert newton.loss is None and newton.status.startswith("too slow")


def test_ranks_by_validation_and_leaves_the_model_as_it_was():
    torch.manual_seed(0)
    model, loss_fn, (x, y) = stretched()
    before = model.weight.clone()
    results = race((model, loss_fn, (x, y), (x, y + 1000)), "lm", seconds=0.2)
    assert results.metric == "validation loss" and results.results[0].loss > 1e5
    assert torch.equal(model.weight, before) and model.weight.grad is None


def test_forms_of_descent_and_schedules_race():
    ways = {"batch_sizes": [1, "full"], "schedules": ["plateau", "step"]}
    results = race(stretched, "sgd", seconds=1, seeds=1, **ways)
    names = {
        f"sgd, batch {size}, {schedule}" for size in (1, "full") for schedule in ways["schedules"]
    }
    assert {each.optimizer for each in results.results if each.loss} == names


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_built_in_problem_trains(name):
    course = Course(PROBLEMS[name], 0)
    run = course.run(Entrant("lm" if name == "pinn" else "adam"), None, steps=12)
    assert not run.failure and run.loss < course.first_loss == course.loss()


@pytest.mark.parametrize(("best", "cliff"), [(1e-6, 4e-6), (0.02, 1), (30, 1e9)])
def test_tuning_finds_a_rate_far_from_the_first(best, cliff):
    losses = {}
    for _ in range(9):
        rate = tuning.next_rate(losses, 1e-3)
        losses[rate] = math.inf if rate > cliff else math.log(rate / best) ** 2
    assert best / 2 < tuning.best_rate(losses) < best * 2


@pytest.mark.parametrize(
    ("second", "close"),
    [([1.1, 11, 111], False), ([0.9, 13, 101], True), ([2, math.inf, 200], False)],
)
def test_a_lead_is_judged_start_by_start(second, close):
    def standing(name, losses):
        runs = [Run(None, [0, 1], [0, 1], [999, x], "diverged" * math.isinf(x)) for x in losses]
        return Standing(name, runs=runs)

    standings = [standing("b", second), standing("a", [1, 10, 100])]
    verdict.rank(standings, 0, None)
    found = verdict.within_noise(standings, 0)
    assert standings[0].optimizer == "a" and found == ["b"] * close
    assert ("within noise" in verdict.recommendation(standings, found, "loss", 0)) == close


@pytest.mark.parametrize(
    ("problem", "options", "message"),
    [
        ("rosenbrok", {}, "unknown problem"),
        ("missing.py:build", {}, "does not exist"),
        (__file__, {}, "name the function"),
        (f"{__file__}:nothing", {}, "no function 'nothing'"),
        (f"{__file__}:Run", {}, "failed with TypeError"),
        (lambda: 3, {}, "a problem is"),
        (
            lambda: (nn.Linear(2, 1), nn.MSELoss(), (torch.ones(4, 3), torch.ones(4, 1))),
            {},
            "shapes",
        ),
        (lambda: Setup(nn.Linear(1, 1), forward=lambda _: torch.tensor(math.nan)), {}, "NaN"),
        (lambda: (nn.Linear(1, 1), nn.MSELoss(), iter([])), {}, "iterator"),
        ("beale", {"optimizers": "adm"}, "unknown optimizer"),
        ("beale", {"optimizers": ""}, "at least one"),
        ("beale", {"seconds": 0}, "seconds"),
        ("beale", {"batch_sizes": ["all"]}, "batch size"),
        ("beale", {"schedules": ["cos"]}, "unknown schedule"),
    ],
)
def test_bad_input_is_named(problem, options, message):
    with pytest.raises(ValueError, match=message):
        race(problem, **{"seconds": 1} | options)
