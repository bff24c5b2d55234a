import pytest
import torch

from ravine.curvature import conjugate_gradient


def system(eigenvalues, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = torch.as_tensor(eigenvalues, dtype=torch.float64)
    noise = torch.randn(len(values), len(values) + 1, generator=generator, dtype=torch.float64)
    basis = torch.linalg.qr(noise[:, 1:]).Q
    return basis * values @ basis.T, noise[:, 0]


def model(A, b, x):
    return float(x @ A @ x / 2 - b @ x)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_it_takes_an_iteration_for_each_distinct_eigenvalue(seed, scale):
    A, b = system([1, 7, 30] * 4, seed)
    solution = conjugate_gradient((scale * A).mv, scale * b, tolerance=1e-9)
    assert (solution.iterations, solution.reason) == (3, "converged")
    torch.testing.assert_close(solution.x, torch.linalg.solve(A, b))


def test_the_inverse_as_preconditioner_solves_in_one_iteration():
    A, b = system(torch.logspace(0, 5, 20))
    solution = conjugate_gradient(A.mv, b, precondition=A.inverse().mv, tolerance=1e-8)
    assert solution.iterations == 1
    torch.testing.assert_close(A @ solution.x, b)


def test_a_warm_start_is_used_and_a_bad_one_does_no_harm():
    A, b = system(torch.logspace(0, 3, 30))
    exact = torch.linalg.solve(A, b)
    assert conjugate_gradient(A.mv, b, exact, tolerance=1e-8).iterations == 0
    for start in 50 * exact, -exact, 100 * b.flip(0), 0 * b:
        assert model(A, b, conjugate_gradient(A.mv, b, start, max_iterations=1).x) < 0


def test_martens_rule_stops_it_once_the_model_barely_falls():
    A, b = system(torch.logspace(0, 4, 200))
    solution = conjugate_gradient(A.mv, b, max_iterations=1000)
    assert solution.reason == "stalled"
    i = solution.iterations
    k = max(10, i // 10)
    now, then = (
        model(A, b, conjugate_gradient(A.mv, b, max_iterations=n, progress=0).x) for n in (i, i - k)
    )
    assert 0.5 * k * 5e-4 < (now - then) / now < k * 5e-4


def test_kept_iterates_carry_their_falling_values():
    A, b = system(torch.logspace(0, 3, 40))
    solution = conjugate_gradient(A.mv, b, b / 900, max_iterations=20)
    values = [each.value for each in solution.iterates]
    assert solution.reason == "iteration limit" and 5 < len(values) < 15
    assert values == pytest.approx([model(A, b, each.x) for each in solution.iterates])
    assert values == sorted(values, reverse=True)


def test_the_last_iteration_needs_no_product():
    A, b = system(range(1, 11))
    calls = []
    solution = conjugate_gradient(
        lambda v: calls.append(v) or A @ v,
        b,
        quadratic=lambda v: float(v @ A @ v),
        max_iterations=4,
    )
    assert len(calls) == 3
    torch.testing.assert_close(solution.x, conjugate_gradient(A.mv, b, max_iterations=4).x)


@pytest.mark.parametrize("eigenvalues", [[-1, -2], [5, 1, -3], [0, 0]])
def test_negative_curvature_stops_it_on_the_way_down(eigenvalues):
    A, b = system(eigenvalues)
    solution = conjugate_gradient(A.mv, b)
    assert solution.reason == "negative curvature"
    assert model(A, b, solution.x) <= 0 <= b @ solution.x


def test_a_zero_right_side_and_a_broken_product():
    assert not conjugate_gradient(lambda v: v, torch.zeros(3), torch.ones(3)).x.any()
    with pytest.raises(ValueError, match="NaN"):
        conjugate_gradient(lambda v: v * torch.nan, torch.ones(3))


class Waits(torch.overrides.TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("__float__", "__bool__", "item", "tolist")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("eigenvalues", "limit"),
    [
        ([1, 7, 30] * 4, 250),
        ([3, 1, -2, 5], 250),
        (range(1, 9000, 99), 30),
        (range(1, 9000, 99), 250),
    ],
)
def test_running_ahead_gives_the_same_result_with_few_waits(eigenvalues, limit):
    A, b = system(list(eigenvalues))
    options = {"max_iterations": limit, "tolerance": 1e-9}
    expected = conjugate_gradient(A.mv, b, **options)
    with Waits() as waits:
        found = conjugate_gradient(A.mv, b, ahead=8, **options)
    assert (found.iterations, found.reason) == (expected.iterations, expected.reason)
    torch.testing.assert_close([*map(vars, found.iterates)], [*map(vars, expected.iterates)])
    assert 0 < waits.count <= 5 + found.iterations / 8


@pytest.mark.parametrize("seed", range(20))
def test_on_any_positive_system_it_descends_to_the_solution(seed):
    torch.manual_seed(seed)
    size = int(torch.randint(1, 30, ()))
    A, b = system(10 ** (3 * torch.rand(size)), seed)
    scales, start = torch.rand_like(b) + 0.1, torch.randn_like(b) if seed % 2 else None
    solution = conjugate_gradient(A.mv, b, start, precondition=scales.mul, progress=-1)
    values = [each.value for each in solution.iterates]
    assert values == pytest.approx([model(A, b, each.x) for each in solution.iterates])
    assert values == sorted(values, reverse=True)
    torch.testing.assert_close(solution.x, torch.linalg.solve(A, b))
