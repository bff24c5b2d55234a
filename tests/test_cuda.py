"""Layers, second-order steps and text on a GPU, against the CPU."""

import copy

import pytest
import torch
from torch import nn

import ravine
from tests.text.conftest import sentences

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DEVICE = "cuda"


class Sequences(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, nn.Linear(4, 1)

    def forward(self, x):
        result = self.layer(x)
        return self.head(result[0] if isinstance(result, tuple) else result)


LAYERS = {
    "cudnn lstm": lambda: nn.LSTM(4, 4, 2, batch_first=True),
    "cudnn gru": lambda: nn.GRU(4, 4, batch_first=True),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True),
    "mlstm": lambda: ravine.nn.MLSTM(4, 4, batch_first=True),
}


def pair(name):
    torch.manual_seed(0)
    model, x = Sequences(LAYERS[name]()).double(), torch.randn(16, 6, 4).double()
    return model, copy.deepcopy(model).to(DEVICE), (x, x[..., :1].cumsum(1))


@pytest.mark.parametrize("kind", ["GGN", "Hessian"])
@pytest.mark.parametrize("name", LAYERS)
def test_curvature_products_match_the_cpus(name, kind):
    *models, batch = pair(name)
    v, products = torch.randn(sum(p.numel() for p in models[0].parameters())).double(), []
    for model, device in zip(models, ("cpu", DEVICE), strict=True):
        objective = ravine.Objective(model, nn.MSELoss(), [[each.to(device) for each in batch]])
        products.append((getattr(ravine.curvature, kind)(objective, model.parameters()) @ v).cpu())
    torch.testing.assert_close(*products)


@pytest.mark.parametrize("optimizer", ["hf", "lm", "lbfgs", "cg", "newton", "diagonal-newton"])
@pytest.mark.parametrize("name", ["cudnn lstm", "attention"])
def test_second_order_optimizers_train(name, optimizer):
    _, model, data = pair(name)
    history = ravine.fit(model, nn.MSELoss(), data, optimizer=optimizer, steps=5)
    assert history.loss[-1] < history.loss[0]


def test_text_trained_on_a_gpu_is_used_on_the_cpu(tmp_path):
    (tmp_path / "text").write_text(sentences(300))
    ravine.text.train(tmp_path / "text", tmp_path / "model", steps=60, device=DEVICE)
    assert ravine.text.load(tmp_path / "model").score(sentences(9, 1)).nats_per_token < 1
