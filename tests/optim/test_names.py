import subprocess
import sys

import pytest
import torch

from ravine import optim


@pytest.mark.parametrize("name", optim.NAMES)
def test_every_name_builds_an_optimizer(name):
    model = torch.nn.Linear(2, 2)
    for source in (model, model.parameters()):
        assert isinstance(optim.create(name.upper(), source), torch.optim.Optimizer)


def test_options_override_a_names_defaults():
    defaults = optim.create("Nesterov", torch.nn.Linear(2, 2), lr=0.5).defaults
    assert (defaults["lr"], defaults["momentum"], defaults["nesterov"]) == (0.5, 0.9, True)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'adma'.*adam, amsgrad.*diagonal-newton"):
        optim.create("adma", torch.nn.Linear(2, 2))


def test_torchs_other_names_pass_through():
    from ravine.optim import RAdam, lr_scheduler
    from ravine.optim.lr_scheduler import StepLR, _LRScheduler
    from ravine.optim.optimizer import Optimizer
    from ravine.optim.swa_utils import AveragedModel

    assert RAdam is torch.optim.RAdam
    assert lr_scheduler is torch.optim.lr_scheduler
    assert (StepLR, _LRScheduler) == (lr_scheduler.StepLR, lr_scheduler._LRScheduler)
    assert Optimizer is optim.Optimizer is torch.optim.Optimizer
    assert AveragedModel is torch.optim.swa_utils.AveragedModel
    assert {*torch.optim.__all__, "HessianFree"} <= set(optim.__all__)
    with pytest.raises(AttributeError, match="Adma"):
        _ = optim.Adma


def test_the_names_load_without_torch():
    script = "import sys; from ravine.optim import NAMES; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
