"""The scan against torch's own recurrent layers."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from ravine.nn import compiled, scanned

KINDS = {
    "tanh": nn.RNN,
    "relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
    "gru": nn.GRU,
    "lstm": nn.LSTM,
}


@pytest.fixture(params=KINDS)
def make(request):
    torch.manual_seed(0)
    return lambda *sizes, **options: KINDS[request.param](*sizes, **options).double()


def tensors(result):
    states, last = result
    states = states if isinstance(states, torch.Tensor) else states.data
    return [states, *(last if isinstance(last, tuple) else [last])]


def derivatives(run, inputs):
    """The results, Jᵀw, Jv by the kept graph, and a Hessian product."""
    torch.manual_seed(1)
    results = tensors(run())
    w = [torch.randn(r.shape, dtype=r.dtype, requires_grad=True) for r in results]
    v = [torch.randn(x.shape, dtype=x.dtype) for x in inputs]
    plain = torch.autograd.grad(results, inputs, w, retain_graph=True)
    kept = torch.autograd.grad(results, inputs, w, create_graph=True)
    tangents = [torch.autograd.grad(kept, w, v, retain_graph=True) for _ in range(2)]
    slope = torch.autograd.grad(sum(r.sin().sum() for r in results), inputs, create_graph=True)
    return results, plain, kept, tangents, torch.autograd.grad(slope, inputs, v)


def assert_same_as_torch(run, inputs):
    expected = derivatives(run, inputs)
    with scanned() as mode:
        found = derivatives(run, inputs)
    assert mode.used
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("route", ["compiled", "torch"])
@pytest.mark.parametrize("batch, hidden", [(1, 1), (3, 8), (21, 37)])
def test_results_and_derivatives(make, monkeypatch, route, batch, hidden):
    monkeypatch.setattr(compiled, "_FEWEST_ROWS", 0 if route == "compiled" else 10**9)
    layer = make(3, hidden)
    x = torch.randn(6, batch, 3, dtype=torch.float64, requires_grad=True)
    state = [torch.randn(1, batch, hidden).double().requires_grad_() for _ in range(2)]
    state = state if isinstance(layer, nn.LSTM) else state[:1]
    first = tuple(state) if len(state) == 2 else state[0]
    assert_same_as_torch(lambda: layer(x, first), [x, *state, *layer.parameters()])


@pytest.mark.parametrize("bias", [True, False])
def test_stacked_both_ways_and_batch_first(make, bias):
    layer = make(3, 5, num_layers=2, bidirectional=True, batch_first=True, bias=bias)
    x = torch.randn(4, 7, 3, dtype=torch.float64)
    assert_same_as_torch(lambda: layer(x), list(layer.parameters()))


def test_packed_sequences(make):
    layer = make(3, 5, num_layers=2, bidirectional=True)
    x = torch.randn(9, 5, 3, dtype=torch.float64)
    packed = pack_padded_sequence(x, [4, 9, 1, 4, 7], enforce_sorted=False)
    assert_same_as_torch(lambda: layer(packed), list(layer.parameters()))


def test_frozen_weights_and_one_sequence(make):
    layer = make(3, 5)
    layer.weight_hh_l0.requires_grad_(False)
    x = torch.randn(12, 3, dtype=torch.float64)
    assert_same_as_torch(lambda: layer(x), [layer.weight_ih_l0, layer.bias_hh_l0])


def test_projections_stay_with_torch():
    layer, x = nn.LSTM(3, 6, proj_size=2).double(), torch.randn(5, 4, 3).double()
    assert_same_as_torch(lambda: layer(x), list(layer.parameters()))


def test_a_gradient_inside_the_loss(make):
    """As in a physics-informed net: the derivatives checked are second and third ones."""
    layer = make(2, 4)
    x = torch.randn(4, 3, 2, dtype=torch.float64, requires_grad=True)

    def run():
        states, _ = layer(x)
        return states, torch.autograd.grad(states.square().sum(), x, create_graph=True)[0]

    assert_same_as_torch(run, list(layer.parameters()))


def test_float32_over_a_wide_batch(make):
    layer, x = make(5, 100), 3 * torch.randn(20, 150, 5)
    expected = tensors(layer(x.double()))
    with scanned(), torch.no_grad():
        found = tensors(layer.float()(x))
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-5, atol=5e-6)


def test_extreme_and_missing_inputs(make):
    layer = make(1, 20)
    x = torch.tensor([1e30, -1e30, 1e-30, 0, 50, -50, 700, torch.nan]).double().view(1, -1, 1)
    expected = layer(x)
    with scanned():
        torch.testing.assert_close(layer(x), expected, equal_nan=True)


def test_in_place_use_of_the_output(make):
    layer, x = make(3, 5), torch.randn(6, 4, 3).double()
    grads = []
    for mode in scanned(), contextlib.nullcontext():
        with mode:
            grads.append(torch.autograd.grad(layer(x)[0].relu_().sum(), layer.weight_hh_l0))
    torch.testing.assert_close(*grads)


def test_products_add_up_to_the_gradients(make):
    layer, x = make(3, 5), torch.randn(6, 4, 3).double()
    with scanned():
        states, last = layer(x)
    w = torch.randn_like(states)
    products = states.grad_fn.products([w, None, None][: len(tensors((states, last)))])
    states.backward(w)
    assert len(products) == 2
    for weight, bias, inputs, deltas in products:
        torch.testing.assert_close(torch.einsum("tbo,tbi->oi", deltas, inputs), weight.grad)
        torch.testing.assert_close(deltas.sum((0, 1)), bias.grad)
