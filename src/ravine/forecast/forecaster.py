"""The forecaster that users hold."""

import functools
import logging
import os
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from ravine.forecast import backtest, output, saving
from ravine.forecast.calendar import show
from ravine.forecast.echo import draw_reservoirs
from ravine.forecast.inputs import to_panel
from ravine.forecast.model import WINDOW, predict
from ravine.forecast.parallel import run_all
from ravine.forecast.regressors import align_future, past_regressors
from ravine.forecast.seasons import find_seasons
from ravine.forecast.series import Panel, Series, list_names
from ravine.reservoir import Ensemble, Reservoir, checks

MAX_HORIZON = 100_000
MAX_ROWS = 50_000_000
logger = logging.getLogger("ravine.forecast")


class Forecaster:
    """Forecasts from echo state networks and exponential smoothers, weighed for each series.

    Args:
        season_length: The main season, in steps; longer ones may still be found. 1 means none.
        units: The size of each reservoir.
        ensemble_size: How many reservoirs there are.
        random_state: The seed that they are drawn from.
        n_jobs: Processes for a panel; -1 is one a core. By default, what
            `joblib.parallel_config` sets, or else all the cores if the work is long enough to pay.
        progress: Show a progress bar. By default, for long work on a terminal.

    What was filled or skipped is logged as a warning, and kept in `notes_`.

    >>> Forecaster().fit(range(100)).forecast(3)["forecast"].round().tolist()
    [100.0, 101.0, 102.0]
    """

    def __init__(
        self,
        season_length: int | str = "auto",
        *,
        units: int = 32,
        ensemble_size: int = 4,
        random_state: int = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        if season_length != "auto":
            season_length = checks.integer("season_length", season_length, 1)
        self.season_length = season_length
        self.units = checks.integer("units", units, 1, 2000)
        self.ensemble_size = checks.integer("ensemble_size", ensemble_size, 2, 200)
        self.random_state = checks.seed(random_state)
        self.n_jobs = n_jobs if n_jobs in (None, -1) else checks.integer("n_jobs", n_jobs, 1)
        self.progress = progress
        self._fitted: Panel | None = None

    def fit(
        self, data: Any, *, column: Hashable | None = None, day_first: bool | None = None
    ) -> Self:
        """Take in one series or a panel.

        `data` is a list, an array, a Series, a frame with one series a column, a long frame
        (unique_id, ds, y), a dict or list of series, a file, or a `ravine.tables.Table`.
        `column` names the values to forecast; other numeric columns may then serve as regressors.
        `day_first` settles dates such as 01/02/2024.
        """
        panel = to_panel(data, column, day_first)
        self._adopt(panel, draw_reservoirs(self.ensemble_size, self.units, self.random_state))
        for note in panel.notes:
            logger.warning(note)
        return self

    def forecast(
        self,
        horizon: int,
        level: float | Iterable[float] | None = (80, 95),
        *,
        future: Any = None,
        day_first: bool | None = None,
    ) -> pd.DataFrame:
        """The next `horizon` steps of each series: unique_id, ds, forecast, lo-80, hi-80, ...

        `future` is a frame or file with the regressors' coming values. Those it holds are used.
        """
        series = self._panel.series
        horizon, levels = self._check_horizon(horizon), _check_levels(level)
        regressors: Sequence[np.ndarray | None] = [None] * len(series)
        if future is not None:
            regressors = align_future(self._panel, future, horizon, day_first)
        jobs = [
            (s.y, m, horizon, x) for s, m, x in zip(series, self._seasons, regressors, strict=True)
        ]
        values = np.hstack(self._predict(jobs, levels))
        times = [each.times(len(each.y), horizon) for each in series]
        plain = all(isinstance(t, np.ndarray) and t.dtype == times[0].dtype for t in times)
        names = ["forecast", *(f"{side}-{level:g}" for level in levels for side in ("lo", "hi"))]
        ids = pd.Index([each.name for each in series], tupleize_cols=False)
        return pd.DataFrame(
            {
                "unique_id": ids.repeat(horizon),
                "ds": np.concatenate(times) if plain else pd.concat(map(pd.Series, times)).array,
                **dict(zip(names, values, strict=True)),
            }
        )

    def backtest(
        self,
        horizon: int,
        level: float | Iterable[float] | None = (80, 95),
        *,
        windows: int = 1,
        regressors: Sequence[str] = (),
    ) -> pd.DataFrame:
        """Forecast each series' last `windows` stretches of `horizon` steps from what came before.

        A row a series: the mean absolute error, plain (mae) and scaled (mase), the same for the
        seasonal naive forecast, and the percentage of values inside each interval. The
        `regressors` named are taken as known in advance.
        """
        horizon, levels = self._check_horizon(horizon), _check_levels(level)
        windows = checks.integer("windows", windows, 1)
        jobs, truths, short = [], [], []
        for index, series in enumerate(self._panel.series):
            known = past_regressors(series, regressors) if len(regressors) else None
            stops = range(len(series.y) - horizon, 1, -horizon)[:windows]
            short += [series] * (not stops)
            for stop in stops:
                past, end = series.until(stop), stop + horizon
                if not np.isnan(series.y[stop:end]).all():
                    # A gap just before the stretch is forecast through, and is not scored.
                    truths.append((index, series.y[len(past.y) : end]))
                    x = None if known is None else known[:end]
                    jobs.append((past.y, self._find_seasons(past), end - len(past.y), x))
        if not jobs:
            raise ValueError(f"a backtest of {horizon} steps needs at least {horizon + 2} values")
        if short:
            logger.warning("too short for this backtest: %s", list_names(short))
        results = zip(jobs, truths, self._predict(jobs, levels), strict=True)
        scores = [
            backtest.score(past, truth, values, (*seasons, 1)[0], levels)
            for (past, seasons, *_), (_, truth), values in results
        ]
        table = pd.DataFrame(scores).groupby([index for index, _ in truths]).mean()
        table.insert(0, "unique_id", [self._panel.series[index].name for index in table.index])
        return table.reset_index(drop=True)

    def summary(self) -> pd.DataFrame:
        """What was found in each series: its span, frequency, seasons and gaps."""
        return pd.DataFrame(
            {
                "unique_id": series.name,
                "start": show(series.times(0, 1)[0]),
                "end": show(series.times(len(series.y) - 1, 1)[0]),
                "length": len(series.y),
                "filled": int(np.isnan(series.y).sum()),
                "frequency": str(series.calendar),
                "seasons": seasons,
            }
            for series, seasons in zip(self._panel.series, self._seasons, strict=True)
        )

    def plot(self, forecast: pd.DataFrame, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure of a forecast after its data, also written to `path` if given."""
        return output.plot(self._panel.series, forecast, path)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, the series and the reservoirs to one file, without pickle."""
        names = ("season_length", "units", "ensemble_size", "random_state")
        saving.save(path, {n: getattr(self, n) for n in names}, self._panel, self._reservoirs)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        options, panel, reservoirs = saving.load(path)
        forecaster = cls(**options)
        forecaster._adopt(panel, reservoirs)
        return forecaster

    @property
    def notes_(self) -> list[str]:
        return self._panel.notes

    @property
    def _panel(self) -> Panel:
        if self._fitted is None:
            raise ValueError("this forecaster has no data yet: call fit first")
        return self._fitted

    def _adopt(self, panel: Panel, reservoirs: Sequence[Reservoir]) -> None:
        self._seasons = [self._find_seasons(series) for series in panel.series]
        self._fitted, self._reservoirs = panel, tuple(reservoirs)

    def _find_seasons(self, series: Series) -> tuple[int, ...]:
        main = self.season_length if isinstance(self.season_length, int) else None
        return find_seasons(series.y, main, series.calendar.seasons)

    def _check_horizon(self, horizon: int) -> int:
        most = min(MAX_HORIZON, MAX_ROWS // len(self._panel.series))
        return checks.integer("horizon", horizon, 1, most)

    def _predict(self, jobs: Sequence[tuple[Any, ...]], levels: list[float]) -> list[np.ndarray]:
        function = functools.partial(predict, levels=levels, ensembles=_ensembles(self._reservoirs))
        seconds = sum(1.5e-3 + 7e-6 * min(len(y), WINDOW) + 2e-6 * steps for y, _, steps, _ in jobs)
        return run_all(function, jobs, seconds, self.n_jobs, self.progress)


@functools.lru_cache(maxsize=8)
def _ensembles(reservoirs: tuple[Reservoir, ...]) -> tuple[Ensemble, Ensemble]:
    return Ensemble(reservoirs[0::2]), Ensemble(reservoirs[1::2])


def _check_levels(level: float | Iterable[float] | None) -> list[float]:
    levels = [] if level is None else list(level) if isinstance(level, Iterable) else [level]
    for each in levels:
        if not isinstance(each, int | float | np.number) or not 1 <= each < 100:
            raise ValueError(f"a level is a percentage from 1 to under 100, like 80, not {each!r}")
    return list(dict.fromkeys(map(float, levels)))
