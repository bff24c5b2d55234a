"""What one cell holds, and the numbers in a column of cells."""

import re
import unicodedata
from collections.abc import Iterable
from enum import Enum

import numpy as np

MONTHS = (
    "january", "february", "march", "april", "may", "june",
    "july", "august", "september", "october", "november", "december",
)  # fmt: skip
MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS) + "|sept"

_MISSING = re.compile(r"|n/?a|#n/a|nan|nat|null|none|missing|[-–—?.*:]+", re.I)
_NUMBER = re.compile(
    r"(?P<before>[-+(]?[$€£¥₹]? ?-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,]|[ '’](?=\d{3}(?!\d)))*(?:[eE][-+]?\d+)?)"
    r" ?[$€£¥₹]?(?P<after>[-)]?) ?(?P<unit>%|°?[^\W\d_]{1,4}(?:/[^\W\d_]{1,3}\d?)?)?"
)
_DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b.*|\d{4}-\d\d-\d\dT.*|\d{1,4}[-/]\d{1,4}|\d{1,2}:\d\d.*"
    r"|\d{4}[-/ ]?[qwm]\d{1,2}|q[1-4][-/ ]?\d{2,4}|\d{4}年\d.*"
    rf"|(?:[a-z]{{3,9}},? )?(?=.*\d)(?:\d+(?:st|nd|rd|th)?[-/., ]*)?(?:{MONTH})(?![a-z])"
    r"(?:[-/., :+\d]|st|nd|rd|th|[ap]m)*",
    re.I,
)
# Keyed by the decimal mark. Groups of two are the Indian lakh and crore.
_SPELLINGS = {
    ".": re.compile(r"(?:[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}|\d*)(?:\.\d*)?(?:[eE][-+]?\d+)?"),
    ",": re.compile(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?:[eE][-+]?\d+)?"),
}
_GROUPING = str.maketrans("", "", " '’")


class Kind(Enum):
    EMPTY = 0
    NUMBER = 1
    DATE = 2
    LABEL = 3


def kind_of(cell: str) -> Kind:
    """What a cell looks like, whichever the decimal mark and the order of day and month."""
    cell = plain(cell)
    if is_missing(cell):
        return Kind.EMPTY
    if _DATE.fullmatch(cell):
        return Kind.DATE
    return Kind.NUMBER if _NUMBER.fullmatch(cell) else Kind.LABEL


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def plain(cell: str) -> str:
    """Full-width digits, no-break spaces and the typographic minus, as their ASCII twins."""
    return unicodedata.normalize("NFKC", cell).replace("−", "-").strip()


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that more cells can be read with, or None if both serve, as for 1,234."""
    lead = 0
    for cell in cells:
        if match := _NUMBER.fullmatch(plain(cell)):
            digits = match["digits"].translate(_GROUPING)
            lead += bool(_SPELLINGS["."].fullmatch(digits))
            lead -= bool(_SPELLINGS[","].fullmatch(digits))
    return None if lead == 0 else "." if lead > 0 else ","


def parse_numbers(cells: np.ndarray, decimal: str) -> np.ndarray:
    """The cells as floats, with NaN for those that hold no finite number."""
    values = _parse_plain(cells) if decimal == "." else None
    if values is None:
        matches = [_NUMBER.fullmatch(plain(cell)) for cell in cells]
        # A unit is dropped only if every number has it: 1.2k beside 900 is not 1.2.
        mixed = len({match["unit"] for match in matches if match}) > 1
        values = np.array(
            [np.nan if not m or (mixed and m["unit"]) else _value(m, decimal) for m in matches]
        )
    return np.where(np.isfinite(values), values, np.nan)


def _parse_plain(cells: np.ndarray) -> np.ndarray | None:
    """The quick way, for a column as a program writes it."""
    try:
        values = np.where(cells == "", "nan", cells).astype(float)
    except ValueError:
        return None
    return None if "_" in "".join(cells) else values  # Python reads the label 1_2 as twelve


def _value(match: re.Match[str], decimal: str) -> float:
    digits = match["digits"].translate(_GROUPING)
    signs = match["before"] + match["after"]
    if not _SPELLINGS[decimal].fullmatch(digits) or ("(" in signs) != (")" in signs):
        return np.nan
    value = float(digits.replace("," if decimal == "." else ".", "").replace(",", "."))
    return -value if "-" in signs or "(" in signs else value
