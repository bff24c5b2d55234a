"""`ravine forecast`: a table in, a forecast out."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

MOST_DESCRIBED = 5


def forecast(
    file: Annotated[
        Path | None,
        Argument(metavar="[FILE]", help="A CSV, TSV or xlsx table. Without one, a made-up series."),
    ] = None,
    horizon: Annotated[int, Option(metavar="N", help="How many steps to forecast.")] = 12,
    column: Annotated[
        str | None,
        Option(metavar="NAME", help="The values to forecast. By default y, or else all."),
    ] = None,
    season: Annotated[
        int | None, Option(metavar="N", min=1, help="The main season, in steps; 1 for none.")
    ] = None,
    level: Annotated[
        list[float] | None,
        Option(metavar="PERCENT", help="An interval; may be repeated. By default 80 and 95."),
    ] = None,
    future: Annotated[
        Path | None, Option(metavar="FILE", help="A table of the regressors' coming values.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Also draw the forecast, as PNG, SVG or PDF.")
    ] = None,
    backtest: Annotated[
        bool, Option("--backtest", help="Print how well the last N steps are forecast instead.")
    ] = False,
    missing: Annotated[
        list[str] | None, Option(metavar="VALUE", help="A value that marks a gap; may be repeated.")
    ] = None,
    day_first: Annotated[
        bool | None, Option("--day-first/--month-first", help="How to read 01/02/2024.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar="MARK", help="The decimal mark, if 1,234 could be either.")
    ] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The workbook's sheet.")] = None,
    encoding: Annotated[str, Option(metavar="NAME", help="The text's encoding.")] = "utf-8",
    seed: Annotated[int, Option(metavar="N", help="The reservoirs' seed.")] = 0,
) -> None:
    """Forecast one series or many, and print CSV."""
    from ravine.forecast import Forecaster, example_series, to_csv
    from ravine.tables import Table, read_table

    def read(path: Path, sheet: str | None = None) -> Table:
        return read_table(
            path, missing=missing or (), decimal=decimal, encoding=encoding, sheet=sheet
        )

    if backtest and future:
        raise ValueError("--backtest scores the past, so it cannot be used with --future")
    if file is None:
        echo("no file given, so this is a made-up series", err=True)
    forecaster = Forecaster(season or "auto", random_state=seed)
    forecaster.fit(
        read(file, sheet) if file else example_series(), column=column, day_first=day_first
    )
    levels = level or [80, 95]
    if plot or not backtest:
        known = read(future) if future else None
        result = forecaster.forecast(horizon, levels, future=known, day_first=day_first)
    if plot:
        forecaster.plot(result, plot)
    if backtest:
        result = forecaster.backtest(horizon, levels)
    summary = forecaster.summary()
    for row in summary.head(MOST_DESCRIBED).itertuples():
        seasons = " and ".join(map(str, row.seasons))
        found = f"{row.frequency}, {row.start} to {row.end}"
        echo(
            f"{row.unique_id!r}: {found}, {f'season {seasons}' if seasons else 'no season'}",
            err=True,
        )
    if len(summary) > MOST_DESCRIBED:
        echo(f"and {len(summary) - MOST_DESCRIBED} more series", err=True)
    sys.stdout.write(to_csv(result))
