"""What all the estimators promise: scikit-learn's contract, checked settings, and saving."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from ravine import storage
from ravine.reservoir import ESNClassifier, ESNGenerator, ESNRegressor, Reservoir

HERE = Path(__file__).parent
X = np.sin(np.arange(120) / 3)[:, None]
SEQUENCES, LABELS = [X[:30], X[:20] ** 2, X[5:40], X[9:50] ** 2], ["sine", "square"] * 2
ESTIMATORS = [ESNRegressor, ESNClassifier, ESNGenerator]
KINDS = [Reservoir, *ESTIMATORS]
ROW_ORDER = ["check_methods_sample_order_invariance", "check_methods_subset_invariance"]


def fitted(kind, **settings):
    model = kind(**{"units": 12, "random_state": 0} | settings)
    data = {ESNRegressor: (X, X[:, 0] ** 2), ESNClassifier: (SEQUENCES, LABELS), ESNGenerator: (X,)}
    model.run(X) if kind is Reservoir else model.fit(*data[kind])
    return model


def output(model):
    if isinstance(model, Reservoir):
        return model.run(X[:2])
    if isinstance(model, ESNGenerator):
        return np.vstack([model.generate(4), model.generate(4, history=X[:3])])
    return (
        model.predict(X[7:15])
        if isinstance(model, ESNRegressor)
        else model.predict_proba(SEQUENCES)
    )


def time_has_an_order(model):
    return (
        dict.fromkeys(ROW_ORDER, "rows are time steps") if isinstance(model, ESNRegressor) else {}
    )


@parametrize_with_checks(
    [ESNRegressor(30), ESNClassifier(20)], expected_failed_checks=time_has_an_order
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_a_misspelt_argument_is_named(kind):
    with pytest.raises(TypeError, match="spectral_raduis"):
        kind(spectral_raduis=0.9)


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("setting", [{"leak_rate": 2}, {"ridge": -1}, {"units": 50_000}], ids=str)
def test_a_bad_setting_is_named(kind, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        fitted(kind, **setting)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"random_state": None},
        {"topology": "random", "leak_rate": np.linspace(0.3, 1, 12), "dtype": np.float64},
        {"topology": np.eye(9, k=1) / 2, "spectral_radius": None, "noise": 1e-3},
    ],
    ids=["unseeded", "arrays", "own matrix"],
)
def test_a_loaded_model_gives_the_same_output(kind, settings, tmp_path):
    model = fitted(kind, **settings)
    model.save(tmp_path / "first")
    kind.load(tmp_path / "first").save(tmp_path / "second")
    np.testing.assert_array_equal(output(kind.load(tmp_path / "second")), output(model))


def test_a_new_process_agrees_from_the_file_and_from_the_seed_without_torch(tmp_path):
    for kind in KINDS:
        fitted(kind).save(tmp_path / kind.__name__)
    script = f"""
import json, runpy, sys
test = runpy.run_path({__file__!r})
models = [(k.load(sys.argv[1] + "/" + k.__name__), test["fitted"](k)) for k in test["KINDS"]]
print(json.dumps([[test["output"](model).tolist() for model in pair] for pair in models]))
assert "torch" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path])
    assert json.loads(printed) == [[output(fitted(kind)).tolist()] * 2 for kind in KINDS]


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_format_1_still_open(kind):
    expected = json.loads((HERE / "saved/outputs-v1.json").read_text())[kind.__name__]
    model = kind.load(HERE / f"saved/{kind.__name__}-v1.safetensors")
    np.testing.assert_allclose(output(model), expected, atol=1e-3)


@pytest.mark.parametrize("solver", ["gram", "qr", "rls"])
def test_a_loaded_regressor_learns_on(solver, tmp_path):
    model = fitted(ESNRegressor, solver=solver)
    model.save(tmp_path / "whole")
    model.save(tmp_path / "light", resumable=False)
    loaded, light = ESNRegressor.load(tmp_path / "whole"), ESNRegressor.load(tmp_path / "light")
    np.testing.assert_array_equal(output(light), output(model))
    for rows in 5, 100:
        for each in model, loaded:
            each.partial_fit(X[:rows], X[:rows, 0] ** 2)
        np.testing.assert_array_equal(output(loaded), output(model))
    with pytest.raises(ValueError, match="resumable=False"):
        light.partial_fit(X, X[:, 0])


@pytest.mark.parametrize("labels", [LABELS, pd.Series(LABELS), [True, False] * 2, [3, -1] * 2])
def test_labels_and_column_names_are_kept(labels, tmp_path):
    frames = [pd.DataFrame(x, columns=["level"]) for x in SEQUENCES]
    ESNClassifier(12, random_state=0).fit(frames, labels).save(tmp_path / "model")
    loaded = ESNClassifier.load(tmp_path / "model")
    assert list(loaded.predict(frames)) == list(labels)
    assert list(loaded.feature_names_in_) == ["level"]


def test_the_wrong_kind_of_file_is_named():
    with pytest.raises(ValueError, match="it holds a ESNGenerator"):
        ESNRegressor.load(HERE / "saved/ESNGenerator-v1.safetensors")


@pytest.mark.parametrize("name", ["reservoir.columns", "state", "readouts"])
def test_arrays_that_do_not_fit_never_reach_the_kernel(name, tmp_path):
    arrays, settings, _ = storage.load(
        HERE / "saved/ESNGenerator-v1.safetensors", "ESNGenerator", 1
    )
    arrays[name] = (
        arrays[name] + 99 if name == "reservoir.columns" else np.hstack([arrays[name]] * 2)
    )
    storage.save(tmp_path / "model", "ESNGenerator", 1, arrays, settings)
    with pytest.raises(ValueError, match=r"do not fit|has shape"):
        ESNGenerator.load(tmp_path / "model").generate(3)
