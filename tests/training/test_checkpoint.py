import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ravine
from ravine.training import Interrupted, checkpoint


def train(path, optimizer="adam", loader=False, stop_at=None, width=4, steps=20):
    torch.manual_seed(0)
    x, y = torch.randn(40, 3), torch.randn(40, 1)
    model = nn.Sequential(
        nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1)
    )
    data = {"data": DataLoader(TensorDataset(x, y), 10, shuffle=True)}
    history = ravine.fit(
        model,
        nn.MSELoss(),
        **(data if loader else {"data": (x, y), "batch_size": 10}),
        optimizer=optimizer,
        steps=steps,
        schedule="warmup-decay",
        validation=(x, y),
        checkpoint=path,
        callback=lambda history: history.steps == stop_at and signal.raise_signal(signal.SIGINT),
    )
    return model, history


@pytest.mark.parametrize(
    ("optimizer", "loader"), [("adam", False), ("muon", True), ("hf", False), ("lbfgs", False)]
)
def test_an_interrupted_run_resumes_exactly(tmp_path, optimizer, loader):
    expected, whole = train(None, optimizer, loader)
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(Interrupted) as stop:
        train(tmp_path / "run", optimizer, loader, stop_at=10)
    assert stop.value.history.steps == 10
    assert signal.getsignal(signal.SIGINT) is handler

    model, history = train(tmp_path / "run", optimizer, loader)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert history.loss == whole.loss
    assert [v.loss for v in history.validation] == [v.loss for v in whole.validation]


def test_a_finished_run_is_not_repeated(tmp_path):
    expected, whole = train(tmp_path / "run")
    model, history = train(tmp_path / "run")
    assert history.seconds == whole.seconds and torch.equal(model[0].weight, expected[0].weight)


@pytest.mark.parametrize(
    ("change", "part"), [({"width": 5}, "model"), ({"optimizer": "sgd"}, "optimizer")]
)
def test_another_runs_checkpoint_is_refused(tmp_path, change, part):
    train(tmp_path / "run", steps=2)
    with pytest.raises(ValueError, match=f"another {part}"):
        train(tmp_path / "run", **change)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_any_optimizer_state_survives(tmp_path):
    x = torch.tensor([[0, 1.5], [2, 0]])
    state = {0: [x.bfloat16(), x.t(), x.cfloat(), x.to_sparse()], "a": (1, float("inf"), True)}
    checkpoint.save(tmp_path / "file", {"part": Holder(state)})
    checkpoint.load(tmp_path / "file", {"part": (loaded := Holder())})
    torch.testing.assert_close(loaded.state, state, rtol=0, atol=0)
    assert isinstance(loaded.state["a"], tuple)


def test_version_1_still_resumes(tmp_path):
    (tmp_path / "run").write_bytes(
        Path(__file__).with_name("checkpoint-1.safetensors").read_bytes()
    )
    _, history = train(tmp_path / "run")
    assert history.steps == 20 and history.seconds[0] == 0.019707428999936383
