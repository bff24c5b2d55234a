import numpy as np
import pytest
import scipy.sparse

from ravine.reservoir import Ensemble, Reservoir

TOPOLOGIES = ["diagonals", "random", "ring"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def plain_run(reservoir, inputs, state=0.0, added=None):
    """The equation in the docstring, in dense float64."""
    (weights,) = reservoir.network(inputs.shape[1]).members
    w, a = reservoir.matrix.toarray(), weights.leak
    h, states = np.zeros(reservoir.units) + state, []
    for t, u in enumerate(inputs):
        h = (1 - a) * h + a * np.tanh(w @ h + weights.inputs @ u + weights.bias)
        h = h if added is None else h + added[t]
        states.append(h)
    return np.array(states)


def radius(reservoir):
    return np.abs(np.linalg.eigvals(reservoir.matrix.toarray())).max()


@pytest.mark.parametrize("units", [1, 5, 16, 17, 47, 130])
@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-13)])
def test_states_follow_the_equation(units, topology, dtype, tolerance):
    leak, x = np.linspace(0.2, 1, units), noise(61, 3)
    reservoir = Reservoir(units, topology=topology, leak_rate=leak, dtype=dtype, random_state=1)
    states = reservoir.run(x)
    assert states.dtype == dtype
    np.testing.assert_allclose(states, plain_run(reservoir, x), atol=tolerance, rtol=0)


def test_huge_inputs_saturate():
    states = Reservoir(20, random_state=0).run([1e30, -1e30])
    assert np.array_equal(np.abs(states), np.ones((2, 20)))


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_tiny_reservoirs_have_the_radius_asked_for(topology):
    for seed in range(100):
        settings = {"topology": topology, "connections": 1 + seed % 10, "random_state": seed}
        reservoir = Reservoir(5 + seed % 16, spectral_radius=0.8, **settings)
        assert radius(reservoir) == pytest.approx(0.8)
        assert np.isfinite(reservoir.run(noise(20))).all()


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("connections", [1, 2, 10])
def test_larger_reservoirs_have_the_radius_asked_for(topology, connections):
    for seed, units in enumerate([81, 128, 150, 240]):
        settings = {"topology": topology, "connections": connections, "random_state": seed}
        assert radius(Reservoir(units, spectral_radius=1.2, **settings)) == pytest.approx(1.2)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_matrix])
@pytest.mark.parametrize("density", [0.03, 1.0])
def test_the_users_own_matrix(form, density):
    matrix = noise(90, 90) * (np.random.default_rng(1).random((90, 90)) < density) / 10
    kept = Reservoir(topology=form(matrix), spectral_radius=None, dtype="float64")
    np.testing.assert_array_equal(kept.matrix.toarray(), matrix)
    np.testing.assert_allclose(kept.run(noise(9, 1)), plain_run(kept, noise(9, 1)), atol=1e-13)
    assert radius(Reservoir(topology=form(matrix), spectral_radius=0.5)) == pytest.approx(0.5)


def test_connections_and_input_settings():
    reservoir = Reservoir(
        200, connections=7, input_connectivity=0.25, input_scale=[1, 0.01], bias=3
    )
    (weights,) = reservoir.network(2).members
    assert set((reservoir.matrix.toarray() != 0).sum(axis=1)) == {7}
    assert list((weights.inputs != 0).sum(axis=0)) == [50, 50]
    np.testing.assert_allclose(np.abs(weights.inputs).max(axis=0), [1, 0.01], rtol=0.4)
    assert 2 < np.abs(weights.bias).max() <= 3


def test_one_setting_leaves_the_other_weights_alone():
    first, second = (Reservoir(30, connections=k, random_state=3).network(2) for k in (3, 9))
    np.testing.assert_array_equal(first.members[0].inputs, second.members[0].inputs)


def test_a_run_goes_on_from_its_last_state():
    reservoir, x = Reservoir(40, leak_rate=0.3), noise(50, 2)
    whole = reservoir.run(x)
    np.testing.assert_array_equal(reservoir.run(x[21:], state=whole[20]), whole[21:])


def test_state_noise():
    reservoir, x = Reservoir(20, noise=0.1, dtype="float64"), noise(30, 1)
    added = reservoir.draw_noise(0, 30)
    assert 0.09 < np.abs(added).max() <= 0.1
    np.testing.assert_array_equal(reservoir.draw_noise(12, 18), added[12:])
    np.testing.assert_allclose(reservoir.run(x), plain_run(reservoir, x, added=added), atol=1e-13)


def test_teacher_forcing_shows_the_output_one_step_late():
    reservoir, x, y = Reservoir(20, dtype="float64"), noise(30, 2), noise(30, 1, seed=1)
    states, late = reservoir.run(x, y), np.vstack([[0], y[:-1]])
    np.testing.assert_allclose(states, plain_run(reservoir, np.hstack([x, late])), atol=1e-13)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_closed_loop_feeds_back_its_own_output(topology):
    reservoir = Reservoir(21, topology=topology, dtype="float64", random_state=0)
    x, readout, state, last = noise(15, 1), noise(25, 2) / 10, noise(21), np.array([0.3, -0.2])
    y = reservoir.generate(readout, 15, last=last, x=x, state=state)
    inputs = np.hstack([x, np.vstack([last, y[:-1]])])
    rows = np.hstack([plain_run(reservoir, inputs, state), inputs, np.ones((15, 1))])
    np.testing.assert_allclose(y, rows @ readout, atol=1e-12)


def test_sequences_and_members_in_parallel_match_single_runs(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    members = [Reservoir(100, connections=3 + seed, random_state=seed) for seed in range(3)]
    xs = [noise(length, 2, seed=length) for length in (900, 1, 0, 1500)]
    for x, states in zip(xs, Ensemble(members).run(xs), strict=True):
        np.testing.assert_array_equal(states, [member.run(x) for member in members])


@pytest.mark.parametrize("leak_rate", [1.0, 0.001])
def test_a_long_sequence_run_in_stretches_follows_the_equation(leak_rate):
    reservoir, x = (
        Reservoir(20, leak_rate=leak_rate, dtype="float64", random_state=0),
        noise(30_000, 1),
    )
    expected = plain_run(reservoir, x, state=0.5)
    np.testing.assert_allclose(reservoir.run(x, state=0.5), expected, atol=1e-13)


def test_a_stretch_that_began_from_the_wrong_state_is_run_again():
    """Strong input wipes the state at first; without it, the units latch and never forget."""
    reservoir = Reservoir(topology=3 * np.eye(4), spectral_radius=None, bias=0, dtype="float64")
    x = np.vstack([1e4 * noise(500, 1), np.zeros((20_000, 1))])
    states = reservoir.run(x)
    assert np.abs(states[-1]).min() > 0.9
    np.testing.assert_allclose(states, plain_run(reservoir, x), atol=1e-13)


def test_a_list_of_equal_arrays_is_several_sequences_and_nested_lists_are_one():
    x = noise(4, 30)
    assert [each.shape for each in Reservoir(8).run(list(x))] == [(30, 8)] * 4
    assert Reservoir(8).run(x.tolist()).shape == (4, 8)


@pytest.mark.parametrize(
    "setting",
    [
        {"units": 0},
        {"units": 10**9},
        {"leak_rate": 2},
        {"leak_rate": [0.5, 0.5]},
        {"spectral_radius": -1},
        {"spectral_radius": float("nan")},
        {"connections": 0.1},
        {"topology": "star"},
        {"topology": np.ones((2, 3))},
        {"topology": np.zeros((3, 3))},
        {"input_connectivity": 0},
        {"input_scale": [1, 2, 3]},
        {"noise": -1},
        {"dtype": "int8"},
        {"random_state": "seed"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Reservoir(**{"units": 10} | setting).run(noise(5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [0, np.nan]}, "NaN or infinity, first at step 1"),
        ({"x": ["a"]}, "array of numbers"),
        ({"x": noise(5, 2)}, "takes 1 channels, not 2"),
        ({"x": noise(5), "y": noise(4)}, "5 steps and y has 4"),
        ({"x": noise(5), "state": noise(3)}, "state has shape"),
        ({"x": [noise(5, 1), noise(5, 2)]}, "differ in their channels"),
    ],
)
def test_bad_data_is_named(arguments, message):
    reservoir = Reservoir(10)
    reservoir.run(noise(5))
    with pytest.raises(ValueError, match=message):
        reservoir.run(**arguments)
