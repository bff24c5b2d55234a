"""Which rows of a file are the header, the data, and the prose around them."""

import re
from collections import Counter
from typing import NamedTuple

from ravine.tables.cells import Kind, kind_of
from ravine.tables.rows import Row, Rows, spread

VALUES = (Kind.NUMBER, Kind.DATE)
SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|average|mean)\b[\w :]*", re.I)
UNIT = re.compile(r"|\(.*\)|\[.*\]")


class Layout(NamedTuple):
    header: int | None
    body: range


class Fit(NamedTuple):
    """How a row compares with the columns that hold numbers or dates."""

    values: int  # cells of their column's kind
    strays: dict[int, str]  # the other cells that are not empty, by column


def find_layout(rows: Rows) -> Layout:
    cells = rows.cells
    width, kinds = _profile(cells)
    if not kinds:  # nothing but text, so only its width can mark the header
        first = next(i for i, row in enumerate(cells) if _filled(row) >= min(width, 2))
        return Layout(first, range(first + 1, len(cells)))
    start = _first_data_row(cells, kinds)
    header = _find_header(rows, start, width, kinds)
    while start - 1 > (-1 if header is None else header):
        fit = _fit(cells[start - 1], kinds)
        under_names = header is not None and fit.values >= len(fit.strays) > 0
        if not (under_names or _is_data(cells[start - 1], kinds)):
            break
        start -= 1
    stop = len(cells)
    while stop > start + 1 and _is_footer(cells, stop - 1, kinds):
        stop -= 1
    return Layout(header, range(start, stop))


def _profile(cells: list[Row]) -> tuple[int, dict[int, Kind]]:
    """The usual number of fields, and the kind of each column that is mostly numbers or dates."""
    sample = [cells[i] for i in spread(len(cells), max(5, min(200, 20_000 // len(cells[-1]))))]
    looks = [[kind_of(cell) for cell in row] for row in sample]
    data = [row for row in looks if any(kind in VALUES for kind in row)]
    width = Counter(map(len, reversed(data or looks))).most_common(1)[0][0]
    if width == 1 and 3 * len(data) < sum(row == [Kind.LABEL] for row in looks):
        return width, {}
    kinds: dict[int, Kind] = {}
    for column in range(width):
        seen = [row[column] for row in reversed(data) if column < len(row)]
        votes = Counter(kind for kind in seen if kind is not Kind.EMPTY).most_common(1)
        if votes and votes[0][0] in VALUES:
            kinds[column] = votes[0][0]
    return width, kinds


def _fit(row: Row, kinds: dict[int, Kind]) -> Fit:
    looks = {column: kind_of(row[column]) for column in kinds if column < len(row)}
    strays = {c: row[c] for c, kind in looks.items() if kind not in (Kind.EMPTY, kinds[c])}
    return Fit(sum(kind is kinds[c] for c, kind in looks.items()), strays)


def _filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _first_data_row(cells: list[Row], kinds: dict[int, Kind]) -> int:
    """The first row whose every value is of its column's kind, or else the closest to that."""
    closest = (-1, 0)
    for index, row in enumerate(cells[:1000]):
        fit = _fit(row, kinds)
        if _numbers_are_names(row, cells[index + 1 : index + 2], kinds):
            continue
        if fit.values and not fit.strays and max(kinds) < 2 * len(row) and not _is_detail(row):
            return index
        closest = max(closest, (fit.values, -index))
    return -closest[1]


def _is_detail(row: Row) -> bool:
    """Such as `Exported:, 2024-01-31`, above the table."""
    return row[0].strip().endswith(":")


def _numbers_are_names(row: Row, below: list[Row], kinds: dict[int, Kind]) -> bool:
    """Whether the row is years, or pandas' 0, 1, 2, above columns of other numbers."""
    names = [row[c].strip() for c in kinds if c < len(row) and row[c].strip()]
    if not below or not names or not all(name.isdecimal() for name in names):
        return False
    numbers = [int(name) for name in names]
    if numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return False
    if numbers[0] == 0 and not row[0].strip():
        return below[0][0].strip() != ""
    under = [below[0][c].strip() for c in kinds if c < len(below[0])]
    if numbers[0] == 0:
        return len(names) > 2 and not all(cell.isdecimal() for cell in under)
    return len(names) > 2 and 1700 < numbers[0] < 2100


def _is_data(row: Row, kinds: dict[int, Kind]) -> bool:
    """Data with a damaged cell, such as `?0.2`, rather than names."""
    fit = _fit(row, kinds)
    if fit.values and not fit.strays:
        return False  # clean, yet passed over: names that are numbers
    dated = any(
        kinds[c] is Kind.DATE and kind_of(row[c]) is Kind.DATE for c in kinds if c < len(row)
    )
    damaged = all(re.search(r"\d|^#", cell) for cell in fit.strays.values())
    return (dated and len(row) > max(kinds)) or (fit.values >= max(1, len(fit.strays)) and damaged)


def _find_header(rows: Rows, start: int, width: int, kinds: dict[int, Kind]) -> int | None:
    """The fullest row of names above the data; of equals, the nearest without values."""
    above = [i for i in range(start) if not _is_data(rows.cells[i], kinds)]

    def names(index: int) -> int:
        row = rows.cells[index]
        if row[0].startswith("# ") and len(row) != width:
            return 0
        distinct = {cell.strip() for cell in row if not UNIT.fullmatch(cell.strip())}
        return min(len(distinct), width) - _is_detail(row)

    def merit(index: int) -> tuple[int, bool]:
        return names(index), not _fit(rows.cells[index], kinds).values

    best = max(reversed(above), key=merit, default=None)
    if best is None or names(best) >= min(width, 2):
        return best
    nearest = rows.cells[above[-1]]
    if len(nearest) >= width:  # a header with blanks, or a title padded by a spreadsheet
        return above[-1] if any(cell.strip() for cell in nearest[1:]) or width == 1 else None
    # One name over `12,5` may be one column with a decimal comma: do not split it silently.
    split_number = rows.separator == "," and all(k is Kind.NUMBER for k in kinds.values())
    return above[-1] if split_number and len(kinds) == width == 2 else None


def _is_footer(cells: list[Row], index: int, kinds: dict[int, Kind]) -> bool:
    row = cells[index]
    fit = _fit(row, kinds)
    for column, cell in enumerate(row):
        if SUMMARY.fullmatch(cell.strip()):  # unless it names a series or a class
            return not any(other[column : column + 1] == (cell,) for other in cells[:index])
    prose = [c for c, cell in fit.strays.items() if re.search(r"[^\W\d]{3}|```", cell)]
    if not fit.values:
        return bool(prose) or len(row) <= max(kinds) or (len(row) > 1 and _filled(row) == 1)
    return len(prose) >= fit.values and min(kinds) in prose
