"""One-triangle Gram matrices and the Cholesky factor, against torch in float64."""

import pytest
import torch

from ravine.linalg.cholesky import cholesky
from ravine.linalg.gram import add_gram, add_outer_gram

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64]),
    pytest.mark.parametrize("n", [5, 128, 145, 263]),
]


@pytest.fixture(autouse=True, params=[1, 2])
def threads(request):
    torch.manual_seed(0)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_close(found, expected):
    error = (found.double() - expected).abs().max()
    assert error <= 200 * torch.finfo(found.dtype).eps * expected.abs().max()


def test_gram_is_added_to_the_upper_triangle(n, dtype):
    for x in torch.randn(1, n), torch.randn(n, 300).T, torch.randn(600, 2 * n)[:, ::2]:
        result = torch.ones(n, n, dtype=dtype)
        add_gram(result, x.to(dtype))
        assert_close(result.triu(), (1 + x.double().T @ x.double()).triu())


def test_outer_gram_equals_the_gram_of_the_formed_rows(n, dtype):
    a, b = torch.randn(n, 3, 7, dtype=dtype), torch.randn(n, 3, 20, dtype=dtype)
    result, rows = torch.ones(n, n, dtype=dtype), (a.double().mT @ b.double()).flatten(1)
    add_outer_gram(result, a, b)
    assert_close(result.triu(), (1 + rows @ rows.T).triu())


def test_cholesky_solves_from_the_upper_triangle_alone(n, dtype):
    x, b, shift = torch.randn(2 * n, n).double(), torch.randn(n), torch.rand(n)
    upper = (x.T @ x).triu().to(dtype) + torch.full((n, n), torch.nan).tril(-1)
    before = upper.triu()
    expected = torch.linalg.solve(x.T @ x + shift.diag(), b.double())
    assert_close(cholesky(upper, shift.to(dtype))(b.to(dtype)), expected)
    assert torch.equal(upper.triu(), before)


@pytest.mark.parametrize("value", [-1, 0, torch.nan, torch.inf])
def test_cholesky_reports_a_matrix_that_is_not_positive_definite(n, dtype, value):
    matrix = torch.eye(n, dtype=dtype)
    matrix[-2, -2] = value
    assert cholesky(matrix) is None
