import collections
import math

import numpy as np
import pytest
import torch

from ravine.text import scoring
from ravine.text.network import Architecture, Network
from ravine.text.softmax import ClusteredSoftmax
from tests.text.conftest import sentences


def torch_log_probabilities(model, ids):
    """The one-layer LSTM, by torch's own."""
    ours, output = model.network.layers[0], model.network.output.tokens
    lstm = torch.nn.LSTM(ours.input_size, ours.hidden_size)
    weights = ours.hx.weight.t(), ours.hh.weight, 0 * ours.hh.bias, ours.hh.bias
    lstm.load_state_dict(dict(zip(lstm.state_dict(), weights, strict=True)))
    return output(lstm(torch.eye(ours.input_size)[ids])[0]).log_softmax(1).detach()


@pytest.mark.parametrize("window", [None, 1, 64, 7000])
def test_score_matches_torchs_lstm(model, window):
    passage = sentences(300 if window != 1 else 2, seed=2)
    ids = torch.from_numpy(model.vocabulary.opened(passage))
    parts = zip(*(part.split(window or len(ids)) for part in (ids[:-1], ids[1:])), strict=True)
    nats = -sum(torch_log_probabilities(model, x).gather(1, y[:, None]).sum() for x, y in parts)
    score = model.score(passage, window)
    assert score.tokens == len(passage) and score.nats == pytest.approx(nats.item(), rel=1e-5)
    assert score.perplexity == pytest.approx(2**score.bits_per_token)


def test_one_stream_is_exact_for_a_network_that_never_forgets():
    torch.manual_seed(0)
    network = Network(Architecture("lstm", 4, 1, None, None), 5).eval().double()
    network.layers[0].hh.bias.data[:8] = torch.tensor([-7.0] * 4 + [30.0] * 4)
    ids = torch.randint(5, (9001,))
    expected = scoring.read(network, ids[:, None])[0].sum().item()
    assert scoring.stream_nats(network, ids.numpy()) == pytest.approx(expected, rel=1e-6)


def test_unseen_symbols_cost_a_finite_amount(model):
    score = model.score("In 罗马")
    assert score.unseen == 2 and model.score("In ").nats < score.nats < 100


def test_lines_are_scored_alone(model, tmp_path):
    lines = ["In Rome we sing for fun with Romers.", "", "sing Rome"]
    (tmp_path / "lines").write_bytes("\r\n".join(lines).encode())
    found = [each.nats for each in model.score_file_lines(tmp_path / "lines")]
    assert found == pytest.approx([model.score(f"{line}\n").nats for line in lines], rel=1e-4)


@pytest.mark.parametrize(("name", "context"), [("model", "In Lima sh"), ("wide_model", "一，")])
def test_next_sums_to_one_and_agrees_with_score(request, name, context):
    model = request.getfixturevalue(name)
    likeliest = model.next(context, 10**6)
    assert sum(chance for _, chance in likeliest) == pytest.approx(1)
    for token, chance in [each for each in likeliest if each[0] != "<unk>"][::300]:
        nats = model.score(context + token).nats - model.score(context).nats
        assert nats == pytest.approx(-math.log(chance), abs=1e-3)


def test_the_clustered_softmax_is_a_distribution():
    torch.manual_seed(0)
    layer = ClusteredSoftmax(3, 4500).double()
    counts = torch.rand(4500).double() * 50
    order = torch.randperm(4500)
    costs, _ = layer(torch.randn(3).double().expand(4500, 3), order)
    assert costs.neg().exp().sum().item() == pytest.approx(1)
    layer.start_from(counts)
    chances = layer(torch.zeros(4500, 3).double(), order)[0].neg().exp()
    torch.testing.assert_close(chances, (counts[order] + 0.5) / (counts + 0.5).sum())


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-9}, {"top_k": 1}, {"top_p": 1e-9}], ids=str
)
@pytest.mark.parametrize("name", ["model", "wide_model"])
def test_the_coldest_sample_takes_the_likeliest_tokens(request, name, options):
    model, expected = request.getfixturevalue(name), ""
    for _ in range(12):
        expected += next(token for token, _ in model.next(expected) if token != "<unk>")
    assert model.sample(length=12, **options) == expected


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, None, 1), (4, 6, 1), (4, 9, 0.7)])
def test_samples_follow_the_models_distribution(model, temperature, top_k, top_p):
    known = [each for each in model.next("In ", 99) if each[0] != "<unk>"]
    tokens, chances = zip(*known[:top_k], strict=True)
    chances = np.array(chances) ** (1 / temperature)
    chances[chances.cumsum() - chances > top_p * chances.sum()] = 0
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": 0}
    drawn = collections.Counter(each[-1] for each in model.samples(4000, "In ", 1, **options))
    assert set(drawn) <= {token for token, chance in zip(tokens, chances, strict=True) if chance}
    np.testing.assert_allclose(
        [drawn[t] / 4000 for t in tokens], chances / chances.sum(), atol=0.025
    )


def test_a_stream_is_the_sample_of_the_same_seed(model):
    sample = model.sample("In", 600, seed=3)
    assert sample == "In" + "".join(model.stream("In", 600, seed=3)) != model.sample("In", 600)
    assert len(sample) == 602 and model.sample("In", 0) == "In"


def test_samples_can_stop_at_the_end_of_a_line(model):
    lines = model.samples(20, line=True, temperature=0.5, seed=0)
    assert all(line.startswith("In ") and line.endswith(".") for line in lines)
    assert len(set(lines)) > 10 and "\n" not in "".join(lines)


def test_unseen_characters_in_a_prompt_are_named(model):
    with pytest.warns(UserWarning, match="'€', '§'"):
        assert len(model.sample("€5 §", 9)) == 13


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"temperature": math.nan}, {"top_k": 0}, {"top_p": 0}, {"length": -1}],
    ids=str,
)
def test_bad_options_are_named(model, options):
    with pytest.raises(ValueError, match=next(iter(options)).replace("_", "-")):
        model.sample(**options)


@pytest.mark.parametrize("tokens", [7, 4500])
def test_the_mean_cost_has_autograds_gradients(tokens):
    torch.manual_seed(0)
    layer = ClusteredSoftmax(3, tokens).double()
    x, y = torch.randn(8, 5, 3).double().requires_grad_(), torch.randint(min(tokens, 3000), (8, 5))
    fused, plain = layer.mean_cost(x, y), layer(x, y)[0].mean()
    found, expected = (torch.autograd.grad(3 * f, [x, *layer.parameters()]) for f in (fused, plain))
    torch.testing.assert_close((fused, found), (plain, expected))
