import datetime
import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ravine.tables import find_column, read_table

CLEAN = "date,shop,sales\n2024-01-01,North,1200.5\n2024-01-02,Süd,-7\n2024-01-03,North,0.25\n"
HEADER, BODY = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read


def assert_clean(table):
    assert table.frame.to_dict("list") == {
        "date": ["2024-01-01", "2024-01-02", "2024-01-03"],
        "shop": ["North", "Süd", "North"],
        "sales": [1200.5, -7, 0.25],
    }


SAVED = {
    "clean": CLEAN,
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", ", "),
    "quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "decimal commas": SEMICOLONS.replace("0.", "0,").replace("-7", "-7,0"),
    "thousands points": SEMICOLONS.replace("1200.5", "1.200,5").replace("0.25", "0,25"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "accounts": CLEAN.replace("1200.5", "$1200.50").replace("-7", "($7)"),
    "typographic minus": CLEAN.replace("-7", "−7"),
    "stated separator": "sep=;\n" + SEMICOLONS,
    "title": "Sales in 2024\n\n" + CLEAN,
    "export details": "Exported:,2024-02-01\nRows:,3\n\n" + CLEAN,
    "units": f"{HEADER}\n,,(EUR)\n{BODY}",
    "total": CLEAN + "Total,,1193.75\n",
    "prose below": CLEAN + '\n"Source: the tills, January 2024"\n',
    "empty rows and columns": CLEAN.replace("\n", ",,\n") + ",,,,\n,,,,\n",
    "joined files": CLEAN.replace("2024-01-03", f"{HEADER}\n2024-01-03"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_is_saved(read, form):
    assert_clean(read(SAVED[form]))


def test_gzip_and_a_stated_encoding(read):
    assert_clean(read(gzip.compress(CLEAN.encode()), "table.csv.gz"))
    assert_clean(read(CLEAN.encode("utf-16"), encoding="utf-16"))


def test_what_is_skipped_is_reported_by_line(read):
    table = read("Sales report\n" + CLEAN + "Total,,1193.75\n")
    assert list(table.frame.index) == [3, 4, 5]
    above, below = table.notes()
    assert "line 1: 'Sales report'" in above
    assert "line 6: 'Total" in below


def test_gaps_and_unreadable_cells_are_told_apart(read):
    cells = ["1", "n/a", "2", "***", "?0.2", "3", "", "-200,0", "4", "5"]
    table = read("t;y\n" + "".join(f"{t};{y}\n" for t, y in enumerate(cells)), missing=-200)
    assert table.frame["y"].dropna().tolist() == [1, 2, 3, 4, 5]
    assert table.notes() == ["column 'y' has 1 unreadable cell, taken as missing: '?0.2' on line 6"]
    assert table.notes(["t"]) == []


def test_a_file_with_no_header_loses_no_row(read):
    table = read("1.5\t2\n3\t4\n5\t6\n")
    assert not table.has_header
    assert table.frame.to_dict("list") == {"column 1": [1.5, 3, 5], "column 2": [2, 4, 6]}


def test_labels_that_look_missing_stay(read):
    assert read("country,y\nNA,1\nDE,2\nNone,3\n").frame["country"].tolist() == ["NA", "DE", "None"]


def test_a_unit_on_some_cells_is_not_dropped(read):
    table = read("t,y\n1,900\n2,1.2k\n3,950\n")
    assert table.unreadable["y"].tolist() == ["1.2k"]


def test_an_ambiguous_comma_needs_the_decimal_mark(read):
    text = "t;y\n1;1,234\n2;2,345\n"
    with pytest.raises(ValueError, match=r"1,234.*--decimal"):
        read(text)
    assert read(text, decimal=",").frame["y"].tolist() == [1.234, 2.345]
    assert read(text, decimal=".").frame["y"].tolist() == [1234, 2345]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "it is empty"),
        ("date,y\n", "a.csv", "no rows of data"),
        ("a,b\n1958-03,1,2\n1958-04,3,4\n", "a.csv", "more fields than the header: line 2"),
        ("y\n12,5\n13,25\n14,5\n", "a.csv", "more fields than the header"),
        ('a,b\n1,"x\n2,y\n3,z\n', "a.csv", "line 2 has a quote that is never closed"),
        (CLEAN.encode("latin-1"), "a.csv", "--encoding"),
        (CLEAN, "a.xlsx", "not an xlsx workbook"),
        (CLEAN, "a.xls", "save the table as CSV or xlsx"),
        (gzip.compress(CLEAN.encode())[:30], "a.csv.gz", "not a whole gzip file"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(read, content, name, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read(content, name)


def test_a_workbook_with_notes_and_an_offset_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this report"])
    sheet = book.create_sheet("Data")
    sheet.append([])
    sheet.append([None, "date", "shop", "sales"])
    for day, shop, sales in [(1, "North", 1200.5), (2, "Süd", -7), (3, "North", "0.25")]:
        sheet.append([None, datetime.datetime(2024, 1, day), shop, sales])
    book.save(path := tmp_path / "book.xlsx")
    assert_clean(table := read_table(path))
    assert "'Data'" in table.notes()[0]
    assert read_table(path, sheet="Data").notes() == []
    with pytest.raises(ValueError, match="no sheet 'Sales'; it has Sheet, Data"):
        read_table(path, sheet="Sales")


@pytest.mark.parametrize("seed", range(30))
def test_what_pandas_writes_comes_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(4, 60), rng.integers(2, 6)
    values = rng.normal(size=shape) * 10.0 ** rng.integers(-8, 9, shape[1])
    values[2:, 1:][rng.random((shape[0] - 2, shape[1] - 1)) < 0.1] = np.nan
    frame = pd.DataFrame(values).add_prefix("x").assign(label=rng.choice(["a, b", "c"], shape[0]))
    separator, decimal = [",.", ";,", ";.", "\t,", "\t.", "|."][seed % 6]
    frame.to_csv(path := tmp_path / "table.csv", sep=separator, decimal=decimal, index=False)
    table = read_table(path).frame
    np.testing.assert_array_equal(table.iloc[:, :-1], values)
    assert table["label"].tolist() == frame["label"].tolist()


def test_columns_are_found_in_any_letter_case(read):
    frame = read(CLEAN).frame
    assert find_column(frame, " SALES") == "sales"
    with pytest.raises(ValueError, match="no column 'sails'; the columns are 'date', 'shop'"):
        find_column(frame, "sails")


@pytest.mark.parametrize("name", ["big.csv", "big.csv.gz", "big.xlsx"])
def test_a_table_past_the_limit_is_refused_even_when_packed(tmp_path, monkeypatch, name):
    frame = pd.DataFrame({"y": ["1" * 200] * 500})
    (frame.to_excel if name.endswith("xlsx") else frame.to_csv)(tmp_path / name)
    monkeypatch.setattr("ravine.tables.rows.MOST_BYTES", 30_000)
    with pytest.raises(ValueError, match="the limit for a table"):
        read_table(tmp_path / name)


@pytest.mark.parametrize("word", ["inf", "unknown"])
def test_a_word_in_the_first_row_does_not_make_it_the_header(read, word):
    frame = read(f"a,b,c\n{word},0.7,5\n7.8,0.9,6\n7.1,0.2,4\n").frame
    assert list(frame) == ["a", "b", "c"] and frame["c"].tolist() == [5, 6, 4]
