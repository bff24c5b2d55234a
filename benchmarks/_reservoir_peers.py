"""Other reservoir libraries, behind one interface. The input is standardised for them."""

from collections.abc import Callable

import numpy as np

RADIUS, INPUT_SCALE, BIAS, RIDGE, WASHOUT = 0.9, 0.03, 0.5, 1e-8, 100  # a good setting for NARMA10

Predict = Callable[[np.ndarray], np.ndarray]


def _reservoirpy_node(nodes, units: int, **more):
    bias = np.random.default_rng(0).uniform(-BIAS, BIAS, units)
    settings = {"sr": RADIUS, "input_scaling": INPUT_SCALE, "input_connectivity": 1.0, "bias": bias}
    return nodes.Reservoir(units, rc_connectivity=10 / units, seed=0, **settings | more)


def fit_reservoirpy(units: int, x: np.ndarray, y: np.ndarray) -> Predict:
    from reservoirpy import nodes

    model = _reservoirpy_node(nodes, units) >> nodes.Ridge(RIDGE)
    return model.fit(x, y, warmup=WASHOUT).run


def fit_jax(units: int, x: np.ndarray, y: np.ndarray) -> Predict:
    """In float64: a float32 Gram matrix cannot resolve this ridge."""
    import jax
    from reservoirpy.jax import nodes

    with jax.enable_x64():
        readout = nodes.Ridge(RIDGE)
        model = (_reservoirpy_node(nodes, units) >> readout).fit(x, y, warmup=WASHOUT)
        jax.block_until_ready(readout.Wout)

    def predict(x: np.ndarray) -> np.ndarray:
        with jax.enable_x64():
            return np.asarray(model.run(x))

    return predict


def fit_rclib(units: int, x: np.ndarray, y: np.ndarray) -> Predict:
    from rclib import ESN, readouts, reservoirs

    model = ESN()
    settings = {"sparsity": 10 / units, "input_scaling": INPUT_SCALE, "include_bias": True}
    model.add_reservoir(reservoirs.RandomSparse(units, RADIUS, **settings))
    model.set_readout(readouts.Ridge(RIDGE, include_bias=True, solver="cholesky"))
    model.fit(x, y, WASHOUT)
    return lambda x: model.predict(x, reset_state_before_predict=False)


FITS = {"ReservoirPy": fit_reservoirpy, "ReservoirPy, JAX": fit_jax, "rclib": fit_rclib}


def runs(units: int, x: np.ndarray) -> dict[str, Callable[[], object]]:
    """Each library's fastest way through the states of x. rclib's is `predict`."""
    from reservoirpy import nodes
    from reservoirpy.jax import nodes as jax_nodes

    plain, jitted = _reservoirpy_node(nodes, units), _reservoirpy_node(jax_nodes, units)
    predict = fit_rclib(units, x[: 2 * WASHOUT], x[: 2 * WASHOUT])
    calls = {
        "ReservoirPy": lambda: plain.run(x),
        "ReservoirPy, JAX": lambda: jitted.run(x).block_until_ready(),
        "rclib": lambda: predict(x),
    }
    for call in calls.values():
        call()
    return calls


def classify_reservoirpy(train: list, labels: np.ndarray, test: list, seed: int) -> np.ndarray:
    """Its sequence-to-vector recipe: a readout of the last state."""
    from reservoirpy import nodes

    reservoir = nodes.Reservoir(500, sr=0.9, lr=0.1, seed=seed)

    def last_states(sequences: list) -> np.ndarray:
        reservoir.run(sequences[0])
        rows = []
        for sequence in sequences:
            reservoir.reset()
            rows.append(reservoir.run(sequence)[-1])
        return np.array(rows)

    readout = nodes.Ridge(1e-2).fit(last_states(train), np.eye(labels.max() + 1)[labels])
    return readout.run(last_states(test)).argmax(axis=1)


def generator_resdag(series: np.ndarray, seed: int) -> Callable[[int, np.ndarray], np.ndarray]:
    import torch
    from resdag import ESN

    model = ESN(seed=seed, dtype=torch.float64).fit(torch.from_numpy(series))

    def generate(steps: int, history: np.ndarray) -> np.ndarray:
        path = model.forecast(torch.from_numpy(history), horizon=steps)
        return path.detach().numpy().reshape(steps, -1)

    return generate
