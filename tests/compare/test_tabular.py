import numpy as np
import pandas as pd
import pytest
import torch

from ravine.compare import table_problem


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    size, kind = rng.normal(1e6, 1e3, 100).round(2), rng.choice(["oak", "elm", "ash"], 100)
    columns = {"id": range(100), "size": size, "kind": kind, "unit": "m", "price": 2 * size + 0.25}
    return pd.DataFrame(columns | {"grade": rng.integers(3, 7, 100)})


def problem(frame, tmp_path, target, task=None, **saving):
    frame.to_csv(tmp_path / "table.csv", index=False, **saving)
    return table_problem(tmp_path / "table.csv", target, task)


def test_regression_standardises_on_the_training_rows(frame, tmp_path):
    found = problem(frame, tmp_path, " PRICE")
    (x, y), (held, _) = found.build().data, found.build().validation
    assert x.shape == (80, 5) and len(held) == 20
    torch.testing.assert_close(x[:, :1], y)
    assert y.mean().item() == pytest.approx(0, abs=1e-6) and y.std(correction=0) == pytest.approx(1)
    assert [note.split("'")[1] for note in found.notes] == ["id", "unit"]


@pytest.mark.parametrize(
    ("target", "task", "outputs"),
    [("kind", None, 3), ("grade", None, 4), ("grade", "regression", 1)],
)
def test_the_target_decides_the_task(frame, tmp_path, target, task, outputs):
    assert problem(frame, tmp_path, target, task).build().model[-1].out_features == outputs


def test_another_spelling_gives_the_same_problem(frame, tmp_path):
    clean = problem(frame, tmp_path, "kind").build().data
    frame.loc[::2, "kind"] = frame.kind.str.upper()
    torch.testing.assert_close(
        problem(frame, tmp_path, "kind", sep=";", decimal=",").build().data, clean
    )


def test_gaps_are_filled_or_left_out_and_counted(frame, tmp_path):
    frame.loc[:2, "price"], frame.loc[5:6, "size"], frame.loc[9, "kind"] = None, None, None
    found = problem(frame, tmp_path, "price")
    assert found.build().data[0].isfinite().all()
    assert "3 rows" in found.notes[0] and "2 gaps in column 'size'" in found.notes[1]


@pytest.mark.parametrize(
    ("change", "target", "task", "message"),
    [
        (lambda f: f, None, None, "--target.*'price'"),
        (lambda f: f, "cost", None, "no column 'cost'"),
        (lambda f: f, "unit", None, "'unit' is the same in every row"),
        (lambda f: f, "kind", "regression", "'kind' holds text"),
        (
            lambda f: f.assign(name=[f"n{i}" for i in f.id]),
            "name",
            None,
            "'name' has 100 different",
        ),
        (lambda f: f.head(9), "price", None, "'price' has 9 values"),
        (lambda f: f[["id", "price"]], "price", None, "no column is left.*'id'"),
    ],
)
def test_an_unusable_table_names_the_column_and_the_cause(
    frame, tmp_path, change, target, task, message
):
    with pytest.raises(ValueError, match=message):
        problem(change(frame), tmp_path, target, task)
