import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from ravine import simd
from ravine.optim.first_order import blocked
from ravine.optim.first_order.newton_schulz import orthogonalise
from tests.optim.first_order.pairs import by_svd

COEFFICIENTS = (3.4445, -4.775, 2.0315)
needs_blocks = pytest.mark.skipif(not simd.FAST_BFLOAT16, reason="needs AVX-512 bfloat16")


def with_spectrum(shape, decades):
    u, _, vt = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    matrix = u * torch.logspace(0, -decades, min(shape)) @ vt
    return matrix / matrix.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(64, 64), (48, 200), (200, 48), (130, 97)])
@pytest.mark.parametrize("decades", [0, 2])
def test_bfloat16_is_accurate_enough(shape, decades, dtype):
    matrix = with_spectrum(shape, decades)
    result = orthogonalise(matrix[None].to(dtype, copy=True), COEFFICIENTS, 5)[0].double()
    assert (result - by_svd(matrix)).norm() < 0.08 * result.norm()


@pytest.mark.parametrize("shape", [(96, 96), (64, 400)])
@pytest.mark.parametrize("decades", [4, 40, 4000])
def test_low_rank_gradients_stay_bounded(shape, decades):
    result = orthogonalise(with_spectrum(shape, decades)[None], COEFFICIENTS, 5)[0]
    assert 0.6 < torch.linalg.matrix_norm(result.float(), 2) < 1.25


@pytest.mark.parametrize("rounds", range(5))
def test_any_number_of_rounds(rounds):
    matrix = with_spectrum((5, 20), 1).double()
    result = orthogonalise(matrix[None] / matrix.norm(), COEFFICIENTS, rounds)
    assert_close(result[0], by_svd(matrix, rounds))


def test_nan_spreads_to_its_own_matrix_alone():
    stack = torch.randn(2, 40, 40) / 40
    stack[0, 3, 5] = torch.nan
    spoilt, sound = orthogonalise(stack, COEFFICIENTS, 5)
    assert spoilt.isnan().all()
    assert sound.isfinite().all()


def check_blocked_products(count, rows, columns):
    """Small integers are summed without error, so each product is known to the bit."""
    memory = torch.full((count * rows * columns + 200,), 7.0)
    stack = memory[100:-100].view(count, rows, columns).random_(-1, 2)
    wide = (stack if rows <= columns else stack.mT).double()
    gram = (wide @ wide.mT).bfloat16().double()
    z = (2 * gram @ gram - gram + 3 * torch.eye(min(rows, columns))).bfloat16().double()

    x = blocked.Program(stack.shape)
    ours = x.gram()
    x.multiply(x.product(ours, ours, (2, -1, 3)))
    result = x.run(stack) if rows <= columns else x.run(stack).mT
    assert_close(result.double(), (z @ wide).bfloat16().double(), rtol=0, atol=0)
    assert (torch.cat([memory[:100], memory[-100:]]) == 7).all()


@needs_blocks
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(count=st.integers(1, 3), rows=st.integers(1, 140), columns=st.integers(1, 140))
def test_blocked_products_of_any_shape(count, rows, columns):
    torch.manual_seed(rows)
    check_blocked_products(count, rows, columns)


@needs_blocks
def test_blocked_products_too_large_for_the_cache():
    check_blocked_products(1, 150, 2100)
