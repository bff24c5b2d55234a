import pytest
import torch
from torch.nn import functional as F

from ravine.compare.long_lag import TASKS, Network, memorisation


def sample(name, length=100):
    return TASKS[name].sample(length, 400, torch.Generator().manual_seed(0))


def steps_of(marks):
    """For each sequence, the steps that are marked, as (marks, B)."""
    return marks.T.nonzero()[:, 1].view(marks.shape[1], -1).T


@pytest.mark.parametrize(
    ("name", "combine"),
    [("addition", torch.add), ("multiplication", torch.mul), ("xor", torch.ne)],
)
def test_the_answer_combines_the_two_marked_values(name, combine):
    x, y = sample(name)
    steps = steps_of(x[..., 1])
    assert [(int(s.min()), int(s.max())) for s in steps] == [(0, 9), (10, 49)]
    torch.testing.assert_close(y[0], combine(*x[..., 0].gather(0, steps)).to(y.dtype))


@pytest.mark.parametrize(
    ("name", "tenths"), [("temporal-order", [0, 4]), ("3-bit-order", [0, 3, 5])]
)
def test_the_answer_is_the_order_of_the_special_symbols(name, tenths):
    x, y = sample(name)
    steps = steps_of(x < 2)
    assert (steps // 10 == torch.tensor(tenths)[:, None]).all()
    assert y[0].tolist() == [int("".join(map(str, b)), 2) for b in x.gather(0, steps).T.tolist()]
    assert len(x.unique()) == 6 and len(y.unique()) == TASKS[name].outputs


def test_a_permutation_ends_with_its_first_symbol():
    x, y = sample("random-permutation")
    assert torch.equal(x[1:], y[:-1]) and torch.equal(x[0], y[-1])
    assert x[0].unique().tolist() == [0, 1] and x[1:].unique().tolist() == list(range(2, 100))


def test_memorisation_recalls_the_opening_after_the_cue():
    x, y = memorisation(10, 5).sample(30, 50)
    assert torch.equal(x[:10], y[-10:]) and x[:10].max() == 4
    assert x[10:, 0].tolist() == [5] * 29 + [6] + [5] * 10 and (y[:-10] == 5).all()


@pytest.mark.parametrize("name", TASKS)
def test_share_wrong_counts_sequences(name):
    task, (_, y) = TASKS[name], sample(name, 10)
    outputs = y[..., None] + 0.039 if task.outputs == 1 else 30.0 * F.one_hot(y, task.outputs)
    assert task.share_wrong(outputs, y) == 0 and task.loss(outputs, y) < 0.002
    outputs[-1, :30] = outputs[-1, :30].roll(1, 1) + 0.002
    outputs[-task.answers, 30:40] = torch.nan
    assert task.share_wrong(outputs, y) == pytest.approx(0.1)


@pytest.mark.parametrize("name", TASKS)
def test_an_untrained_network_gets_them_wrong(name):
    torch.manual_seed(0)
    model = Network(TASKS[name], units=8)
    loss, _, states = model.evaluate(sample(name, 10))
    assert loss.isfinite() and states.shape[1:] == (400, 8)
    assert model.share_wrong(10, count=600) > 0.3


def test_a_sequence_too_short_is_refused():
    with pytest.raises(ValueError, match="at least 10"):
        TASKS["addition"].sample(5, 1)
