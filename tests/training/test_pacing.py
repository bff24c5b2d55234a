import pytest
import torch
from torch.nn import functional as F

import ravine
from tests.curvature.zoo import perceptron


def fitted(data, **options):
    """The history, and for each step the sizes of the batches that the model saw."""
    torch.manual_seed(0)
    net, seen = perceptron(2, 8, 1), [{}]
    net.register_forward_pre_hook(lambda _, x: seen[-1].update({id(x[0]): x[0]}))
    history = ravine.fit(
        net, F.mse_loss, data, optimizer="hf", callback=lambda _: seen.append({}), **options
    )
    return history, [[len(x) for x in step.values()] for step in seen[:-1]]


def sample(count):
    x = torch.randn(count, 2)
    return x, x[:, :1].sin() + 0.1 * torch.randn(count, 1)


@pytest.mark.parametrize("count", [None, 10_001], ids=["sampler", "tensors"])
def test_on_much_data_the_batch_grows_and_the_step_shrinks(count):
    torch.manual_seed(1)
    history, sizes = fitted(sample(count) if count else sample, steps=40)
    assert min(sizes) >= [100] and sizes[0][0] < 400 and sizes[-1][0] > 2500
    assert history.lr[0] == 1 and history.lr[-1] < 0.1
    assert history.loss[-1] < 0.012  # the noise alone gives 0.01


def test_little_data_is_taken_whole_with_whole_steps():
    history, sizes = fitted(sample(200), steps=10)
    assert sizes == [[200]] * 10 and history.lr == [1] * 10


def test_the_batch_grows_until_it_is_all_the_data():
    _, sizes = fitted(sample(1000), steps=20)
    assert sizes[0] < [1000] == sizes[-1]


@pytest.mark.parametrize("form", [list, iter])
def test_ready_batches_are_joined_in_growing_numbers(form):
    history, sizes = fitted(form([sample(16) for _ in range(40)]), steps=12)
    assert sizes[0] == [16] and max(map(len, sizes)) > 6
    assert history.stop_reason == ("steps" if form is list else "data")


def test_a_given_batch_size_and_schedule_are_kept():
    history, sizes = fitted(sample(640), steps=12, batch_size=64, schedule="constant")
    assert sizes == [[64]] * 12 and history.lr == [1] * 12
