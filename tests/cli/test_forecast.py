import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from ravine.cli import app
from ravine.forecast import Forecaster, example_series, to_csv

VISITORS = example_series()
CLEAN = VISITORS.rename_axis("Month").to_csv(date_format="%Y-%m", lineterminator="\n")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(text, *options):
        (tmp_path / "data.csv").write_text(text, encoding="utf-8")
        return CliRunner().invoke(app, ["forecast", "data.csv", *options], catch_exceptions=False)

    return command


def parsed(result):
    return pd.read_csv(io.StringIO(result.stdout), dtype={"unique_id": str})


def process(*arguments):
    line = [sys.executable, "-c", "from ravine.cli import main; main()", "forecast", *arguments]
    return subprocess.run(line, capture_output=True, text=True)


def test_the_command_prints_what_python_returns(command):
    result = command(CLEAN, "--horizon", "6", "--level", "90")
    assert result.stdout == to_csv(Forecaster().fit(VISITORS).forecast(6, 90))
    assert "monthly, 2013-01-01 to 2024-12-01, season 12" in result.stderr


def test_with_no_file_it_forecasts_the_example(command):
    assert CliRunner().invoke(app, ["forecast"]).stdout == command(CLEAN).stdout


def test_a_prose_footer_changes_nothing(command):
    footer = "\nVisitors to the park: monthly totals. Jan 13 ? Dec 24\n\n"
    assert command(CLEAN + footer).stdout == command(CLEAN).stdout


def test_unreadable_cells_are_reported_on_stderr(tmp_path):
    days = pd.date_range("1981-01-01", periods=60)
    cells = [f"?0.{i}" if i in (5, 6, 40) else f"{10 + np.sin(i):.1f}" for i in range(60)]
    rows = [f'"{day:%Y-%m-%d}";{cell}' for day, cell in zip(days, cells, strict=True)]
    path = tmp_path / "raw.csv"
    path.write_text("\n".join(['"Date";"Lows, 1981"', *rows, "", "Lows in one town, 1981"]))
    result = process(str(path), "--horizon", "2")
    assert parsed(result)["ds"].tolist() == ["1981-03-02", "1981-03-03"]
    assert "3 unreadable cells, taken as missing: '?0.5' on line 7" in result.stderr
    assert "filled 3 missing values" in result.stderr


def test_a_european_sensor_log(command, caplog):
    hours = pd.date_range("2004-03-10 18:00", periods=240, freq="h")
    values = np.where(np.arange(240) % 50 == 7, -200, 3 + np.sin(hours.hour * np.pi / 12))
    rows = [
        f"{hour:%d/%m/%Y;%H.%M.%S};{value:.3f};{i};;"
        for i, (hour, value) in enumerate(zip(hours, values, strict=True))
    ]
    rows = [row[:20] + row[20:].replace(".", ",") for row in rows]
    text = "\n".join(["Date;Time;CO(GT);T;;", *rows, ";;;;;", ";;;;;"])
    result = command(text, "--column", "co(gt)", "--missing", "-200", "--decimal", ",")
    assert "hourly, 2004-03-10 18:00:00" in result.stderr
    assert "filled 5 missing values" in caplog.text
    truth = 3 + np.sin(np.arange(18, 30) * np.pi / 12)
    np.testing.assert_allclose(parsed(result)["forecast"], truth, atol=0.05)


def test_a_mistake_gets_one_line_and_a_failing_status(tmp_path):
    (path := tmp_path / "co2.csv").write_text("Date,Mean\n1958-03,1958.2,315.7\n1958-04,1958.3,317")
    result = process(str(path))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "co2.csv: rows have more fields than the header" in result.stderr


def test_the_order_of_day_and_month(command):
    text = "date,y\n" + "".join(f"{i:02}/02/2024,{i}\n" for i in range(1, 9))
    with pytest.raises(ValueError, match="--day-first or --month-first"):
        command(text)
    assert parsed(command(text, "--day-first"))["ds"][0] == "2024-02-09"
    assert parsed(command(text, "--month-first"))["ds"][0] == "2024-09-02"


def test_conflicting_rows_are_named_by_date_and_line(command):
    with pytest.raises(ValueError, match=r"rows for 2013-02-01.* on line 3 and 7 on line 146"):
        command(CLEAN + "2013-02,7\n")


@pytest.mark.parametrize("separator", ["\n", ","])
def test_bare_numbers_down_or_across(command, separator):
    result = command(separator.join(map(str, range(10, 30))), "--horizon", "2")
    np.testing.assert_allclose(parsed(result)["forecast"], [30, 31], atol=0.01)


def test_item_numbers_keep_their_zeros(command):
    text = "item_id,ds,y\n" + "".join(f"{n},{t},{t}\n" for n in ("007", "010") for t in range(9))
    assert parsed(command(text, "--horizon", "1"))["unique_id"].tolist() == ["007", "010"]


def test_rows_with_no_value_can_serve_as_the_future(command):
    offers = np.random.default_rng(0).integers(0, 2, 64)
    rows = [f"{t},{50 + 20 * offer if t < 60 else ''},{offer}\n" for t, offer in enumerate(offers)]
    result = command("step,y,offer\n" + "".join(rows), "--horizon", "4", "--future", "data.csv")
    np.testing.assert_allclose(parsed(result)["forecast"], 50 + 20 * offers[60:], atol=0.01)


def test_a_backtest_and_a_plot(command, tmp_path):
    result = command(CLEAN, "--backtest", "--plot", "park.png")
    assert result.stdout == to_csv(Forecaster().fit(VISITORS).backtest(12))
    assert (tmp_path / "park.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_never_replaces_the_data(command, tmp_path):
    with pytest.raises(ValueError, match="'csv' is not supported"):
        command(CLEAN, "--plot", "data.csv")
    assert (tmp_path / "data.csv").read_text() == CLEAN
