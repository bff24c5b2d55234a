import random

import pytest
import torch

from ravine import linalg, simd
from ravine.linalg import product


@pytest.fixture(autouse=True)
def always_ours(monkeypatch):
    monkeypatch.setattr(product, "_BEATS_BLAS", True)
    monkeypatch.setattr(product, "_SMALL", 1)


def matrix(rows, columns, dtype, layout):
    if layout == "transposed":
        return torch.randn(columns, rows, dtype=dtype).t()
    step = 2 if layout == "strided" else 1
    return torch.randn(rows, step * columns, dtype=dtype)[:, ::step]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_shape_and_layout_matches_float64(dtype):
    draw = random.Random(0)
    torch.manual_seed(0)
    for _ in range(60):
        m, k, n = (draw.choice([8, 9, 17, 48, 49, 100, 257, 400, 777]) for _ in range(3))
        layouts = draw.choices(["plain", "transposed", "strided"], k=2)
        a, b = matrix(m, k, dtype, layouts[0]), matrix(k, n, dtype, layouts[1])
        error = linalg.matmul(a, b) - a.double() @ b.double()
        assert error.abs().max() < 4 * k * torch.finfo(dtype).eps, (m, k, n, layouts)


def test_more_threads_than_work(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    for m, k, n in (8, 40, 8), (20, 3, 9), (9, 3, 20):
        a, b = torch.randn(m, k), torch.randn(k, n)
        torch.testing.assert_close(linalg.matmul(a, b), a @ b)


def test_mismatched_shapes_get_torchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linalg.matmul(torch.ones(20, 30), torch.ones(31, 20))


def test_large_buffers_are_aligned_and_whole():
    buffer = linalg.empty((3, 500, 1001), torch.ones(1, dtype=torch.float64))
    assert buffer.shape == (3, 500, 1001)
    assert buffer.data_ptr() % 64 == 0
    assert buffer.fill_(1).sum() == buffer.numel()


def test_a_buffer_is_used_again_only_once_every_view_is_gone():
    like = torch.ones(1)
    view = linalg.empty((1234, 1000), like).fill_(1)[0]
    address = view.data_ptr()
    other = linalg.empty((1234, 1000), like).fill_(2)
    assert (view == 1).all()
    del view
    assert linalg.empty((1234, 1000), like).data_ptr() == address != other.data_ptr()


@pytest.mark.skipif(not simd.FAST_BFLOAT16, reason="the processor has no fast bfloat16")
@pytest.mark.parametrize("shape", [(130, 1100, 70), (20, 5000, 50), (50, 300, 500)])
@pytest.mark.parametrize("transposed", ["", "a", "b"])
def test_medium_precision_multiplies_bfloat16_factors(shape, transposed):
    m, k, n = shape
    a = torch.randn(k, m).t() if transposed == "a" else torch.randn(m, k)
    b = torch.randn(n, k).t() if transposed == "b" else torch.randn(k, n)
    a, b = (x.bfloat16().double().mul(1 + 1e-3).float() for x in (a, b))  # away from ties
    a[0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    expected = (a.bfloat16().double() @ b.bfloat16().double()).float()
    with linalg.medium_precision():
        found = linalg.matmul(a, b)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3, equal_nan=True)
