"""Read a table as people save it: CSV, TSV or xlsx, with titles, footers and local spellings."""

from ravine.tables.dates import parse_dates
from ravine.tables.table import Table, find_column, read_table
from ravine.tables.times import find_times

__all__ = ["Table", "find_column", "find_times", "parse_dates", "read_table"]
