"""A file as rows of text cells."""

import csv
import datetime
import gzip
import io
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import ParseError

from ravine.tables.cells import Kind, kind_of

SEPARATORS = ("\t", ";", "|", ",")  # the rarer in ordinary text, the earlier
SPACES = " "
MOST_BYTES = 500 * 10**6  # unpacked; reading takes about 15 times as much memory
UNSUPPORTED = {".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".json", ".zip", ".npy", ".pdf"}

Row = tuple[str, ...]  # the garbage collector stops visiting a tuple of text, but never a list


class Rows(NamedTuple):
    cells: list[Row]
    lines: list[int]  # where each row is in the file, counting from 1
    separator: str | None  # None for a workbook or a single column
    notes: list[str]


def read_rows(path: Path, encoding: str, sheet: str | None) -> Rows:
    """The rows that hold anything."""
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED:
        raise ValueError(f"{suffix} files cannot be read: save the table as CSV or xlsx")
    _check_size(path.stat().st_size)
    if suffix in (".xlsx", ".xlsm"):
        return _read_workbook(path, sheet)
    return _split(_read_text(path, encoding))


def spread(count: int, most: int = 200) -> range:
    """Positions from all over a table, so that a long preamble cannot outvote the data."""
    return range(0, count, count // most | 1)


def _read_text(path: Path, encoding: str) -> str:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            text = file.read(MOST_BYTES + 1)
    except UnicodeError:
        raise ValueError(f"it is not {encoding} text: name its encoding with --encoding") from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a known encoding") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"it is not a whole gzip file: {error}") from None
    _check_size(len(text))
    return text.removeprefix("\ufeff").replace("\0", "")


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"it holds over {MOST_BYTES // 10**6} MB, the limit for a table: split it, or read it "
            "with pandas and pass the frame in Python"
        )


def _split(text: str) -> Rows:
    stated = re.match(r'"?sep=(.)"?\n', text)
    if stated:
        text = text[stated.end() - 1 :]
    separator = stated[1] if stated else _find_separator(text)
    if separator == SPACES:
        text = re.sub(r" +$", "", text.replace("\t", " "), flags=re.M)
    reader = csv.reader(io.StringIO(text), delimiter=separator or "\0", skipinitialspace=True)
    cells, lines, line = [], [], 1
    try:
        for row in reader:
            # In a single column, "" is how a missing value is told from a blank line.
            if "".join(row).strip() or (separator is None and row == [""] and '""' in text):
                cells.append(tuple(row))
                lines.append(line)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a quote that is never closed ({error})") from None
    if cells and text.count('"') % 2 and "\n" in cells[-1][-1].strip():
        raise ValueError(f"line {lines[-1]} has a quote that is never closed")
    return Rows(cells, lines, separator, [])


def _find_separator(text: str) -> str | None:
    """Of those that split most lines, the one that leaves the fewest cells of mere text."""
    lines = [line for line in text[:1_000_000].split("\n") if line.strip()]
    sample = [lines[i][:2000] for i in spread(len(lines), 50)]

    def split(separator: str) -> list[list[str]]:
        return [next(csv.reader([s], delimiter=separator, skipinitialspace=True)) for s in sample]

    def label_share(rows: list[list[str]]) -> float:
        labels = [_is_text(cell) for row in rows if len(row) > 1 for cell in row]
        return round(sum(labels) / len(labels), 1)

    splits = {separator: split(separator) for separator in SEPARATORS}
    wide = {separator: sum(len(row) > 1 for row in rows) for separator, rows in splits.items()}
    # Lines of prose that no separator splits, such as a long preamble, have no vote.
    voters = sum(
        kind_of(line) is not Kind.LABEL or any(len(rows[i]) > 1 for rows in splits.values())
        for i, line in enumerate(sample)
    )
    spaced = [
        [kind_of(cell) in (Kind.NUMBER, Kind.DATE) for cell in line.split()]
        for line in sample
        if kind_of(line) is not Kind.NUMBER and ", " not in line and not line.startswith("#")
    ]
    aligned = sum(sum(row) > 1 for row in spaced)
    usable = [s for s in SEPARATORS if 2 * wide[s] > max(voters, aligned)]
    if usable:
        return min(usable, key=lambda separator: label_share(splits[separator]))
    return SPACES if 2 * aligned > voters else None


def _is_text(cell: str) -> bool:
    """`2024-01-31;North` begins like a date, but is the mark of a wrong split."""
    return kind_of(cell) is Kind.LABEL or any(each in cell for each in SEPARATORS[:-1])


def _read_workbook(path: Path, name: str | None) -> Rows:
    import openpyxl  # slow to import, and most tables are text

    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # about styles and extensions, never about values
            _check_size(sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {}
            for sheet in book.worksheets:
                if sheet.title == name or (name is None and sheet.sheet_state == "visible"):
                    sheet.reset_dimensions()  # some writers state a wrong size
                    sheets[sheet.title] = [list(map(_as_text, row)) for row in sheet.values]
    except (zipfile.BadZipFile, zlib.error, KeyError, ParseError) as error:
        raise ValueError(f"it is damaged, or is not an xlsx workbook: {error}") from None
    if not sheets:
        raise ValueError(f"it has no sheet {name!r}; it has {', '.join(book.sheetnames)}")
    kept = {
        title: {line: row for line, row in enumerate(rows, 1) if "".join(row).strip()}
        for title, rows in sheets.items()
    }
    title = max(kept, key=lambda title: len(kept[title]))
    notes = [f"read the longest sheet, {title!r}; --sheet picks another"] * (
        sum(map(bool, kept.values())) > 1
    )
    width = max(map(len, kept[title].values()), default=0)
    cells = [(*row, *[""] * (width - len(row))) for row in kept[title].values()]
    return Rows(cells, list(kept[title]), None, notes)


def _as_text(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
