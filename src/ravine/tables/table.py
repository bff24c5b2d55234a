"""A file as a frame of numbers and text."""

import os
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ravine.tables.cells import Kind, decimal_mark, is_missing, kind_of, parse_numbers
from ravine.tables.layout import Layout, find_layout
from ravine.tables.rows import Rows, read_rows, spread


@dataclass
class Table:
    """What a file holds. The frames are indexed by line number, for messages."""

    frame: pd.DataFrame  # floats where a column is mostly numbers, else text; NaN where missing
    cells: pd.DataFrame  # the same as written
    has_header: bool  # if not, the names are "column 1", "column 2" and so on
    skipped: list[str]  # a note for each part of the file that is not in the frame
    unreadable: dict[str, pd.Series]  # cells, now NaN, that spoil a column of numbers

    def notes(self, columns: Iterable[Hashable] | None = None) -> list[str]:
        """What a user should be told, if these are the columns in use."""
        used = set(self.frame.columns if columns is None else columns)
        notes = list(self.skipped)
        for name, cells in self.unreadable.items():
            if name in used:
                shown = [f"{cell[:20]!r} on line {line}" for line, cell in cells.head(5).items()]
                notes.append(
                    f"column {name!r} has {len(cells)} unreadable cell{'s' * (len(cells) > 1)}, "
                    f"taken as missing: {', '.join(shown)}{', ...' * (len(cells) > 5)}"
                )
        return notes


def read_table(
    path: str | os.PathLike[str],
    *,
    missing: Iterable[str | float] | str | float = (),
    decimal: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Table:
    """Read a CSV, TSV, space-aligned or xlsx file. Text may be gzipped.

    The separator, the header, titles, footers and the spelling of numbers are found from the file.
    `missing` gives further values that mark a gap, such as -200. `decimal` is "." or ",", for a
    file whose numbers could be read with either.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', not {decimal!r}")
    given = missing if isinstance(missing, Iterable) and not isinstance(missing, str) else [missing]
    markers = [str(marker).strip() for marker in given]
    try:
        rows = read_rows(Path(path), encoding, sheet)
        if not rows.cells:
            raise ValueError("it is empty")
        layout = find_layout(rows)
        cells = _tabulate(rows, layout)
        frame, unreadable = _convert(cells, markers, decimal, rows.separator)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    skipped = rows.notes + _skipped(rows, layout)
    return Table(frame, cells, layout.header is not None, skipped, unreadable)


def find_column(frame: pd.DataFrame, name: Hashable) -> Hashable:
    """The column that a user means by `name`, in whatever letter case."""
    if name in frame.columns:
        return name
    found = [c for c in frame.columns if _tidy(str(c)).casefold() == _tidy(str(name)).casefold()]
    if len(found) == 1:
        return found[0]
    names = ", ".join(map(repr, frame.columns[:30])) + ", ..." * (frame.shape[1] > 30)
    raise ValueError(f"there is no column {name!r}; the columns are {names}")


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _tabulate(rows: Rows, layout: Layout) -> pd.DataFrame:
    header = () if layout.header is None else rows.cells[layout.header]
    kept = [i for i in layout.body if rows.cells[i] != header]  # joined files repeat the header
    if not kept:
        raise ValueError("it has no rows of data")
    body = [rows.cells[i] for i in kept]
    width = len(header) or Counter(map(len, body)).most_common(1)[0][0]
    for index, row in enumerate(body):
        if len(row) != width:
            if "".join(row[width:]).strip():
                raise ValueError(
                    f"rows have more fields than the {'header' if header else 'others'}: line "
                    f"{rows.lines[kept[index]]} has {len(row)}, against {width}. Name every "
                    "column, and put quotes around a value that holds the separator"
                )
            body[index] = row[:width] + ("",) * (width - len(row))
    grid = np.frompyfunc(str.strip, 1, 1)(np.array(body, dtype=object))
    names = [_tidy(name).removeprefix("# ") for name in header or [""] * width]
    used = [c for c in range(width) if names[c] or grid[:, c].any()]
    return pd.DataFrame(
        grid[:, used],
        index=pd.Index(np.array(rows.lines)[kept], name="line"),
        columns=_distinct([names[c] or f"column {i}" for i, c in enumerate(used, 1)]),
        dtype=object,
    )


def _distinct(names: list[str]) -> list[str]:
    taken: dict[str, None] = {}
    for position, name in enumerate(names, 1):
        while name in taken:
            name = f"{name} (column {position})"
        taken[name] = None
    return list(taken)


def _skipped(rows: Rows, layout: Layout) -> list[str]:
    above = [i for i in range(layout.body.start) if i != layout.header]
    notes = []
    for where, part in [("above", above), ("below", range(layout.body.stop, len(rows.cells)))]:
        if part:
            text = _tidy(" ".join(rows.cells[part[0]]))
            count = f"{len(part)} lines" if len(part) > 1 else "1 line"
            notes.append(
                f"skipped {count} {where} the data, from line {rows.lines[part[0]]}: "
                f"{text[:40] + '...' * (len(text) > 40)!r}"
            )
    return notes


def _convert(
    cells: pd.DataFrame, markers: list[str], decimal: str | None, separator: str | None
) -> tuple[pd.DataFrame, dict[str, pd.Series]]:
    # Each distinct spelling is read once.
    factors = {name: pd.factorize(column.to_numpy()) for name, column in cells.items()}
    samples = {name: list(texts[spread(len(texts), 30)]) for name, (_, texts) in factors.items()}
    marks = {
        name: decimal or decimal_mark(sample) or decimal_mark(factors[name][1][:5000])
        for name, sample in samples.items()
        if Kind.NUMBER in map(kind_of, sample)
    }
    stated = set(marks.values()) - {None}
    usual = stated.pop() if len(stated) == 1 else "." if separator == "," else None
    columns, unreadable = {}, {}
    for name, (codes, texts) in factors.items():
        marked = np.isin(texts, markers)
        if name in marks:
            mark = marks[name] or usual or _default_mark(name, texts)
            numbers = parse_numbers(np.where(marked, "", texts), mark)
            spoilt = np.isnan(numbers) & ~marked
            spoilt[spoilt] = [not is_missing(text) for text in texts[spoilt]]
            if np.isfinite(numbers)[codes].sum() > spoilt[codes].sum():
                gaps = [
                    parse_numbers(np.array([m], object), decimal_mark([m]) or ".") for m in markers
                ]
                columns[name] = np.where(np.isin(numbers, gaps), np.nan, numbers)[codes]
                if spoilt.any():
                    unreadable[name] = cells[name][spoilt[codes]]
                continue
        columns[name] = _labels(texts, marked)[codes]
    return pd.DataFrame(columns, index=cells.index), unreadable


def _default_mark(name: str, texts: np.ndarray) -> str:
    doubtful = next((t for t in texts if "," in t and kind_of(t) is Kind.NUMBER), None)
    if doubtful:
        raise ValueError(
            f"in column {name!r}, the comma in {doubtful} could mark decimals or thousands: "
            "give the decimal mark with --decimal"
        )
    return "."


def _labels(texts: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """NA and None stay as they are: among labels they may be Namibia and a dosage."""
    if all(map(is_missing, texts[~marked])):
        return np.full(len(texts), np.nan)
    labels = np.array([_tidy(text) for text in texts], dtype=object)
    labels[marked | (labels == "")] = np.nan
    return labels
