import copy
import itertools
import time

import numba
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ravine
from ravine.training import SCHEDULES

mse = nn.MSELoss()


def regression(n=50):
    torch.manual_seed(0)
    x = torch.randn(n, 3)
    return nn.Linear(3, 1), x, x @ torch.tensor([[1.0], [-2.0], [0.5]]) + 3


def batches_seen(data, **options):
    seen, w = [], torch.zeros(1, requires_grad=True)

    def forward(batch):
        seen.append(batch)
        return w.square().sum()

    return seen, ravine.fit(w, forward=forward, data=data, optimizer="sgd", **options)


@pytest.mark.parametrize("size", [1, 16, "full"])
def test_matches_a_plain_torch_loop(size):
    model, x, y = regression()
    twin = copy.deepcopy(model)
    options = {"batch_size": size, "shuffle": False, "clip": 1.0, "epochs": 3}
    history = ravine.fit(model, mse, (x, y), optimizer="adam", lr=0.05, **options)

    optimizer, losses = torch.optim.Adam(twin.parameters(), lr=0.05), []
    for rows in torch.arange(50).split(50 if size == "full" else size) * 3:
        optimizer.zero_grad()
        loss = mse(twin(x[rows]), y[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert history.loss == pytest.approx(losses, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(model.weight, twin.weight, rtol=1e-4, atol=1e-5)
    assert (history.epochs, history.stop_reason) == (3, "epochs")


def test_each_epoch_sees_every_example_once_in_a_new_order():
    seen, _ = batches_seen(torch.arange(10), batch_size=4, epochs=2, seed=0)
    first, second = torch.cat(seen).view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_seed_repeats_a_run_and_leaves_the_callers_stream_alone():
    state = torch.get_rng_state()
    runs = [batches_seen(torch.arange(20), batch_size=5, steps=4, seed=s)[0] for s in (1, 1, 2)]
    first, again, other = (torch.cat(run).tolist() for run in runs)
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


class Unsized:
    def __iter__(self):
        return iter("abc")


@pytest.mark.parametrize(
    ("data", "budget", "expected", "reason"),
    [
        (list("abc"), {"epochs": 2}, "abcabc", "epochs"),
        (list("abc"), {"steps": 4}, "abca", "steps"),
        (list("abc"), {"steps": 40, "epochs": 1}, "abc", "epochs"),
        (Unsized(), {"epochs": 2}, "abcabc", "epochs"),
        (iter("abc"), {"steps": 5}, "abc", "data"),
        (itertools.cycle("ab"), {"steps": 3}, "aba", "steps"),
        (None, {"steps": 2}, [None, None], "steps"),
        (lambda n: n, {"steps": 2, "batch_size": 7}, [7, 7], "steps"),
    ],
)
def test_forms_of_data_and_budgets(data, budget, expected, reason):
    seen, history = batches_seen(data, **budget)
    assert (seen, history.stop_reason) == (list(expected), reason)


def test_seconds_end_the_run_and_leave_out_compilation(monkeypatch):
    now, w = [0.0], torch.zeros(1, requires_grad=True)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def forward(_):
        with numba.core.compiler_lock.global_compiler_lock:
            now[0] += 100
        now[0] += 1
        return w.square().sum()

    history = ravine.fit(w, forward=forward, seconds=4.5)
    assert (history.seconds, history.stop_reason) == ([1, 2, 3, 4, 5], "seconds")


@pytest.mark.parametrize("form", ["arrays", "dataset", "loader"])
@pytest.mark.parametrize("optimizer", ["adam", "hf", "lm", "lbfgs"])
def test_reaches_the_known_answer(form, optimizer):
    model, x, y = regression()
    data = {
        "arrays": (x.double().numpy(), y.double().numpy()),
        "dataset": torch.utils.data.Subset(TensorDataset(x, y), range(50)),
        "loader": DataLoader(TensorDataset(x, y), 16, shuffle=True),
    }[form]
    options = {"lr": 0.2, "steps": 200} if optimizer == "adam" else {"steps": 20}
    ravine.fit(model, mse, data, optimizer=optimizer, **options)
    np.testing.assert_allclose(model.weight.detach()[0], [1, -2, 0.5], atol=0.01)


def test_takes_torchs_lbfgs():
    model, x, y = regression(200)
    ravine.fit(model, mse, (x, y), optimizer=torch.optim.LBFGS(model.parameters()), steps=2)
    assert mse(model(x), y) < 1e-8


def test_clips_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.zeros(5, 1), freeze=False, sparse=True)
    options = {"optimizer": "sgd", "lr": 1.0, "clip": 1.0, "steps": 1}
    ravine.fit(table, forward=lambda _: table(torch.tensor([1, 1, 3])).sum(), **options)
    torch.testing.assert_close(table.weight[:, 0], -torch.tensor([0, 2, 0, 1, 0]) / 5**0.5)


@pytest.mark.parametrize("general", [False, True])
def test_validation_is_the_loss_of_all_its_data_in_evaluation_mode(general):
    linear, x, y = regression(2500)
    model = nn.Sequential(linear, nn.Dropout(0.5), nn.Identity().eval())
    loss = {"forward": lambda b: mse(model(b[0]), b[1])} if general else {"loss_fn": mse}
    history = ravine.fit(model, data=(x[:99], y[:99]), validation=(x, y), epochs=3, **loss)
    assert [each.step for each in history.validation] == [2, 4, 6]
    assert history.validation[-1].loss == pytest.approx(mse(linear(x), y).item(), rel=1e-5)
    assert [layer.training for layer in model] == [True, True, False]


def test_keep_best_ends_at_the_lowest_validation_loss():
    w = torch.zeros((), requires_grad=True)
    options = {"optimizer": "sgd", "lr": 1.0, "steps": 10, "validate_every": 1, "keep_best": True}
    ravine.fit(w, forward=lambda _: -w, validation=lambda: abs(w.item() - 4), **options)
    assert w.item() == 4


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("step", [1, 1, 0.1, 0.01]),
        ("inverse-time", [1 / (1 + 2.25 * t) for t in range(4)]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.853553, 0.5, 0.146447]),
        ("warmup-decay", [0.01, 0.75 / 0.95, 0.5 / 0.95, 0.25 / 0.95]),
        ("plateau", [1, 1, 1, 0.5]),
        ("constant", [1, 1, 1, 1]),
        (lambda spent: 1 + spent, [1, 1.25, 1.5, 1.75]),
    ],
)
def test_schedules(schedule, rates):
    assert callable(schedule) or schedule in SCHEDULES
    w = torch.zeros((), requires_grad=True)
    optimizer = ravine.optim.SGD([w], lr=1.0)
    options = {"optimizer": optimizer, "schedule": schedule, "validation": lambda: 1.0}
    history = ravine.fit(w, forward=lambda _: -w, steps=4, **options)
    assert history.lr == pytest.approx(rates, rel=1e-5)
    assert w.item() == pytest.approx(sum(rates), rel=1e-5)
    assert optimizer.param_groups[0]["lr"] == 1


def test_steps_a_torch_scheduler():
    w = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    history = ravine.fit(w, forward=lambda _: -w, optimizer=optimizer, schedule=schedule, steps=5)
    assert history.lr == [1, 1, 0.5, 0.5, 0.25]


def test_a_callback_stops_the_run():
    _, history = batches_seen(None, steps=9, callback=lambda h: h.steps == 3 and "enough")
    assert (history.steps, history.stop_reason) == (3, "enough")


@pytest.mark.parametrize("steps", [1000, 2])
def test_divergence_returns_to_good_weights(steps):
    model, x, y = regression()
    start = mse(model(x), y)
    with pytest.warns(RuntimeWarning, match="diverged"):
        lr = 5.0 if steps > 2 else 1e38
        history = ravine.fit(model, mse, (x, y), optimizer="sgd", lr=lr, steps=steps)
    assert history.stop_reason == "diverged" and mse(model(x), y) <= start


@pytest.mark.parametrize("row", [0, 45])
def test_nan_in_the_data_is_named_and_the_weights_survive(row):
    model, x, y = regression()
    x[row, 1] = torch.nan
    with pytest.raises(ValueError, match="holds NaN"):
        ravine.fit(model, mse, (x, y), batch_size=8, shuffle=False, epochs=1)
    assert model.weight.isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": None}, "give a budget"),
        ({"steps": -1}, "steps must be"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": "all"}, "batch_size"),
        ({"optimizer": "adm"}, "unknown optimizer"),
        ({"optimizer": torch.optim.Adam}, "name or an instance"),
        ({"optimizer": "hf", "clip": 1}, "leave out clip"),
        ({"schedule": "cos"}, "unknown schedule"),
        ({"forward": print}, "either loss_fn"),
        ({"data": None}, "needs data"),
        ({"data": []}, "no batches"),
        ({"data": (torch.ones(3, 3), torch.ones(4, 1))}, "3 and 4"),
        ({"data": torch.ones(3, 3)}, r"tuple \(x, y\)"),
        ({"loss_fn": nn.MSELoss(reduction="none")}, "one number"),
        ({"keep_best": True}, "needs validation"),
    ],
)
def test_bad_arguments_are_named(change, message):
    model, x, y = regression()
    with pytest.raises(ValueError, match=message):
        ravine.fit(model, **{"loss_fn": mse, "data": (x, y), "steps": 1} | change)


def test_progress_goes_to_stderr_and_the_history_plots(capsys, tmp_path):
    model, x, y = regression()
    history = ravine.fit(model, mse, (x, y), validation=(x, y), steps=30, progress=True)
    printed = capsys.readouterr()
    assert not printed.out and "step 30" in printed.err
    training, validation = history.plot(tmp_path / "loss.png").lines
    assert list(training.get_ydata()) == history.loss and len(validation.get_xdata()) == 20
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
