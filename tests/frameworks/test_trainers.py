"""Lightning and Hugging Face's Trainer, by way of the examples."""

import copy

import pytest
import torch
from torch.testing import assert_close

from ravine import optim

# Both libraries advise on loaders and hardware through warnings. Those from ravine still fail.
pytestmark = pytest.mark.filterwarnings(
    "ignore", "error:::ravine", "error:.*(lr_scheduler|optimizer).step"
)


@pytest.fixture(autouse=True)
def seed_and_no_network(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    torch.manual_seed(0)


def test_lightning_gives_torchs_result_and_resumes_its_checkpoint(tmp_path):
    from examples.frameworks.with_lightning import Regression, train

    ours, theirs, resumed = Regression(), Regression(torch.optim.AdamW), Regression()
    theirs.load_state_dict(ours.state_dict())
    assert train(ours)[1] < 0.02
    train(theirs, epochs=3)[0].save_checkpoint(tmp_path / "early.ckpt")
    train(resumed, checkpoint=tmp_path / "early.ckpt")
    assert_close(resumed.state_dict(), ours.state_dict(), rtol=1e-3, atol=1e-4)


def test_hugging_faces_trainer_gives_torchs_result(tmp_path):
    from examples.frameworks.with_transformers import tiny_model, train

    ours = tiny_model().double()
    theirs = copy.deepcopy(ours)
    train(ours, optim.AdamW(ours.parameters(), lr=0.01), tmp_path / "ours")
    train(theirs, torch.optim.AdamW(theirs.parameters(), lr=0.01), tmp_path / "theirs")
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)


def test_hugging_faces_trainer_learns_and_resumes_with_muon(tmp_path):
    from examples.frameworks.with_transformers import tiny_model, train

    model, resumed = tiny_model(), tiny_model()
    optimizer = optim.Muon(model, lr=0.02)
    hidden = set(optimizer.param_groups[0]["params"])
    names = [name for name, p in model.named_parameters() if p in hidden]
    assert len(names) == 4
    assert all(".attn." in name or ".mlp." in name for name in names)

    assert train(model, optimizer, tmp_path) < 0.3
    train(resumed, optim.Muon(resumed, lr=0.02), tmp_path, str(tmp_path / "checkpoint-15"))
    assert_close(resumed.state_dict(), model.state_dict())


def test_lightning_steps_a_second_order_optimizer():
    from examples.frameworks.second_order_lightning import main

    assert main() < 1e-3
