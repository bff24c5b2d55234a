import pytest
import torch
from torch.nn import functional as F

from ravine import linalg, nn


def by_equations(layer, x, h, c):
    """The papers' equations, one step at a time."""
    states = []
    for row in x:
        if isinstance(layer, nn.RNN):
            h = torch.tanh(row @ layer.hx.weight + layer.hh(h))
        else:
            a = row @ layer.hx.weight + layer.hf((row @ layer.fx.weight) * layer.fh(h))
            if isinstance(layer, nn.MLSTM):
                i, f, g, o = a.chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            else:
                h = a.tanh()
        states.append(h)
    return torch.stack(states)


@pytest.fixture(params=["RNN", "MRNN", "MLSTM"])
def layer(request):
    torch.manual_seed(0)
    options = {} if request.param == "RNN" else {"factors": 13}
    return getattr(nn, request.param)(7, 19, **options).double()


@pytest.mark.parametrize("tokens", [True, False])
def test_values_gradients_and_tangents_follow_the_equations(layer, tokens):
    ids = torch.randint(7, (9, 5))
    rows = F.one_hot(ids, 7).double() if tokens else torch.randn(9, 5, 7).double()
    h, c = torch.randn(2, 1, 5, 19).double()
    params = list(layer.parameters())
    w = torch.randn(9, 5, 19).double().requires_grad_()
    v = [torch.randn_like(p) for p in params]

    def derivatives(states):
        grads = torch.autograd.grad(states, params, w, create_graph=True)
        return states, grads, torch.autograd.grad(grads, w, v)

    states, _ = layer(ids if tokens else rows, (h, c) if isinstance(layer, nn.MLSTM) else h)
    expected = by_equations(layer, rows, h[0], c[0])
    torch.testing.assert_close(derivatives(states), derivatives(expected))


def test_a_sequence_is_one_autograd_node(layer):
    states, _ = layer(torch.randint(7, (50, 2)))
    below = [node for node, _ in states.grad_fn.next_functions if node]
    assert len(below) == len(list(layer.parameters()))


def test_the_last_state_carries_on(layer):
    x = torch.randint(7, (12, 3))
    first, last = layer(x[:11])
    second, _ = layer(x[11:], last)
    torch.testing.assert_close(torch.cat([first, second]), layer(x)[0])


def test_other_shapes_of_input(layer):
    x = torch.randint(7, (12, 3))
    states, _ = layer(x)
    torch.testing.assert_close(layer(x[:, 1].to(torch.uint8))[0], states[:, 1])
    assert layer(x[:, :0])[0].shape == (12, 0, 19)
    layer.batch_first = True
    torch.testing.assert_close(layer(x.t())[0], states.transpose(0, 1))


def test_the_last_state_has_torchs_shape():
    for x in torch.randn(4, 2, 3), torch.randn(4, 3):
        assert nn.RNN(3, 5)(x)[1].shape == torch.nn.RNN(3, 5)(x)[1].shape


def test_torch_func_and_batched_gradients(layer):
    x = torch.randn(4, 2, 7).double()

    def run(x):
        return layer(x)[0][-1].sum(0)

    expected = torch.autograd.functional.jacobian(run, x)
    torch.testing.assert_close(torch.func.jacrev(run)(x), expected)
    torch.testing.assert_close(torch.autograd.functional.jacobian(run, x, vectorize=True), expected)


def test_bfloat16_and_autocast(layer):
    x = torch.randn(3, 4, 7)
    expected = layer.float()(x)[0]
    with torch.autocast("cpu"):
        states, _ = layer(x.bfloat16())
        states.sum().backward()
    torch.testing.assert_close(states, expected, atol=0.1, rtol=0)
    torch.testing.assert_close(
        layer.bfloat16()(x.bfloat16())[0].float(), expected, atol=0.1, rtol=0
    )


def test_changing_a_weight_before_backward_is_an_error(layer):
    states, _ = layer(torch.randint(7, (5, 2)))
    with torch.no_grad():
        layer.hx.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        states.sum().backward()


@pytest.mark.parametrize(
    "x, state, cause",
    [
        (torch.tensor([[7]]), None, "token ids must be 0 to 6"),
        (torch.tensor([[-1]]), None, "token ids must be 0 to 6"),
        (torch.ones(4, 2, 6), None, r"\(T, B, 7\)"),
        (torch.ones(4, 2, 7).double(), None, "float64"),
        (torch.ones(0, 2, 7), None, "empty"),
        (torch.ones(4, 2, 7), torch.ones(1, 3, 5), "state"),
    ],
)
def test_bad_input_names_its_cause(x, state, cause):
    with pytest.raises(ValueError, match=cause):
        nn.MRNN(7, 5)(x, state)


def radius(matrix):
    return torch.linalg.eigvals(matrix.detach().double()).abs().max().item()


@pytest.mark.parametrize("units", [1, 5, 60])
def test_rnn_starts_as_an_echo_state_network(units):
    weight = nn.RNN(3, units).hh.weight
    assert radius(weight) == pytest.approx(1.1, rel=1e-5)
    assert ((weight != 0).sum(1) == min(15, units)).all()


def test_echo_state_reaches_every_gate_of_torchs_layers():
    torch.manual_seed(0)
    model = torch.nn.ModuleList(
        [torch.nn.LSTM(40, 30, 2, bidirectional=True), torch.nn.GRUCell(40, 30)]
    )
    nn.echo_state_(model, spectral_radius=0.7, connections=4, input_scale=0.01)
    for name, p in model.named_parameters():
        if "bias" in name:
            assert not p.any()
        elif "ih" in name:
            assert p.std().item() == pytest.approx(0.01, rel=0.1)
        else:
            assert ((p != 0).sum(1) == 4).all()
            assert all(radius(gate) == pytest.approx(0.7, rel=1e-5) for gate in p.split(30))


@pytest.mark.parametrize("factors", [10, 30, 50])
def test_echo_state_sets_the_radius_of_an_mrnns_transition(factors):
    layer = nn.echo_state_(nn.MRNN(4, 30, factors=factors), spectral_radius=0.9)
    for gains in layer.fx.weight:
        assert radius(layer.hf.weight * gains @ layer.fh.weight) == pytest.approx(0.9, rel=1e-5)


def test_echo_state_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="no recurrent layer"):
        nn.echo_state_(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="connections"):
        nn.echo_state_(torch.nn.RNN(2, 2), connections=0)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.MLSTM])
def test_medium_precision_stays_near_float32(kind):
    torch.manual_seed(0)
    layer, x = kind(7, 50), torch.randn(6, 19, 7)

    def results():
        states, _ = layer(x)
        return states, *torch.autograd.grad(states.square().sum(), list(layer.parameters()))

    with linalg.medium_precision():
        rounded = results()
    for found, expected in zip(rounded, results(), strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()
