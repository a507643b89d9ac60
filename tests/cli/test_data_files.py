"""A file gives the clean file's values however it was saved, or an error that names the cause."""

import bz2
import datetime as dt
import gzip
import io
import lzma
import unicodedata
import zipfile
from argparse import Namespace
from unittest.mock import patch

import pandas as pd
import pytest
from commanding import train, write
from hypothesis import given
from hypothesis import strategies as st

from gbtrees.cli import csv_reader
from gbtrees.cli.sheet import open_sheet
from gbtrees.data.inputs.reading import learn_table

CLEAN = 'town,price,y\nZürich,1234.5,1\n"Lee, MA",,0\nSão Paulo,-0.25,1\n'
VALUES = {
    "town": ["Zürich", "Lee, MA", "São Paulo"],
    "price": [1234.5, None, -0.25],
    "y": [1, 0, 1],
}
EUROPEAN = "town;price;y\nZürich;1.234,5;1\nLee, MA;;0\nSão Paulo;-0,25;1\n"


def sheet_of(content, **options):
    write("data.csv", content)
    unset = dict.fromkeys(["encoding", "separator", "decimal", "date_order", "quiet"])
    return open_sheet("data.csv", ["y"], Namespace(**unset | options))


def values_of(content, **options):
    sheet = sheet_of(content, **options)
    return {name: sheet.infer(name, "").to_pylist() for name in sheet.names}


def column_of(texts, separator=",", **options):
    rows = "".join(f'"{text}"{separator}1\n' for text in texts)
    return values_of(f"x{separator}y\n{rows}", **options)["x"]


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return buffer.getvalue()


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": EUROPEAN,
    "tabs": EUROPEAN.replace(";", "\t"),
    "bars": EUROPEAN.replace(";", "|"),
    "single spaces": pd.DataFrame(VALUES).to_csv(sep=" ", decimal=",", index=False),
    "lined up": 'town  price y\nZürich  1234.5 1\n"Lee, MA"  NA   0\n"São Paulo" -0.25 1\n',
    "Excel's separator line": "sep=;\n" + EUROPEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("1\n", "1\n\n  \n,,\n"),
    "title": "Prices, by town, 2024\n\n" + CLEAN,
    "title that names the target": "Model of y\n" + CLEAN,
    "padded title": "Prices,,\nTarget,,\ny,,\n" + CLEAN,
    "spaces": 'town , price ,y \n Zürich , 1234.5,1\n "Lee, MA" , ,0\nSão Paulo,-0.25, 1\n',
    "quote after a space": 'y, town, price\n1, Zürich, 1234.5\n0, "Lee, MA",\n1, São Paulo, -.25',
    "a separator ends each line": CLEAN.replace("\n", ",\n"),
    "a separator ends some lines": CLEAN.replace("1\n", "1,\n"),
    "totals": CLEAN + "Total,1234.25,2\n",
    "units": CLEAN.replace("y\n", "y\n,EUR,\n", 1),
    "units in brackets": CLEAN.replace("y\n", "y\nname,[EUR],-\n", 1),
    "two files joined": CLEAN.replace("São", "town,price,y\nSão"),
    "NA": CLEAN.replace(",,", ",NA,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"]},
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
    "zip": zipped(train=CLEAN),
    "Parquet under another name": pd.DataFrame(VALUES).to_parquet(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_gives_the_clean_values_however_it_was_saved(how):
    assert values_of(SAVED[how]) == VALUES


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Vaë Töbñ-Tiçé", "utf-8"),
        ("\x1b[32mZoë\x1b[0m 👨‍🔧", "utf-8"),
        ("Malmö £5 €", "cp1252"),
        ("Ação 25 °C m²", "cp1252"),
        ("Нижний Новгород и Москва", "cp1251"),
        ("東京タワー", "cp932"),
    ],
)
def test_encodings_are_told_apart_and_a_guess_is_reported(text, encoding):
    sheet = sheet_of(f"x,y\n{text},1\nBob,2\n".encode(encoding))
    assert sheet.cells("x").to_pylist() == [text, "Bob"]
    assert (encoding in "".join(sheet.notes)) == (encoding != "utf-8")


def test_accents_that_are_stored_apart_give_the_same_levels():
    towns = values_of(unicodedata.normalize("NFD", CLEAN))["town"]
    assert set(learn_table([[town] for town in towns]).schema.columns[0].levels) == {
        *VALUES["town"]
    }


def test_the_encoding_and_the_separator_can_be_given():
    found = values_of("x^y\nŁódź^1\n".encode("cp1250"), encoding="cp1250", separator="^")
    assert found == {"x": ["Łódź"], "y": [1]}


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1,234.5", "1,000,000", "12"], [1234.5, 1e6, 12]),
        (["1 234,5", "1\N{NO-BREAK SPACE}000", "0,125"], [1234.5, 1000, 0.125]),
        (["1'234.5", "12,34,567"], [1234.5, 1234567]),
        (["$1,200.50", "-$3", "($4.25)"], [1200.5, -3, -4.25]),
        (["\N{MINUS SIGN}2.5", "3.5-", "+1e3", "inf"], [-2.5, -3.5, 1000, float("inf")]),
        (["12.5%", "7 %"], [0.125, 0.07]),
        (["1.234", "2.5"], [1.234, 2.5]),
        (["1.234", "17"], [1.234, 17]),
        (["TRUE", "false", "?"], [1, 0, None]),
        ([str(2**60 + 1), "-"], [2**60 + 1, None]),
        (["007", "12"], ["007", "12"]),
        (["1" * 25, "1" * 24 + "2"], ["1" * 25, "1" * 24 + "2"]),
        (["1", "2", "3+"], ["1", "2", "3+"]),
        (["NA", "EU", "", "None"], ["NA", "EU", None, "None"]),
        (["1.2.10", "2.1.11"], ["1.2.10", "2.1.11"]),
        (["May", "now", "today"], ["May", "now", "today"]),
        (["1:30", "2 days 00:00:05"], [dt.timedelta(minutes=90), dt.timedelta(2, 5)]),
    ],
)
def test_a_column_is_read_as_what_it_holds(texts, expected):
    assert column_of(texts) == expected


@pytest.mark.parametrize(
    "layout",
    [
        "%Y-%m-%d",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %H:%M",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%Y %H:%M",
        "%d-%b-%y",
        "%B %d, %Y",
    ],
)
def test_dates_are_read_in_the_usual_layouts(layout):
    hour = 15 if "%M" in layout else 0
    dates = [dt.datetime(2024, 1, 31, hour), dt.datetime(2023, 2, 3, hour)]
    assert column_of([*(date.strftime(layout) for date in dates), "NA"]) == [*dates, None]


def test_one_places_offsets_keep_their_clock_and_several_become_utc():
    found = column_of(["2024-03-01T10:00:00+01:00", "2024-07-01T10:00+0200", "2024-03-01 10:00"])
    assert {time.hour for time in found} == {10}
    found = column_of(["2024-03-01T12:00:00+02:00", "2024-03-01T05:00:00-05:00"])
    assert found == [dt.datetime(2024, 3, 1, 10)] * 2


def test_a_lone_column_may_have_decimal_commas():
    assert values_of("y\n1,5\n2\n") == {"y": [1.5, 2]}


@pytest.mark.parametrize(
    ("name", "separator"), [("Preis, netto", ";"), ("P(a|b)", ","), ("a;b", ","), ("it's 'x'", "|")]
)
def test_a_name_may_hold_another_separator(name, separator):
    text = f"{name}^x^y\n1^2^3\n".replace("^", separator)
    assert values_of(text) == {name: [1], "x": [2], "y": [3]}


def test_an_ambiguous_number_is_settled_by_an_option_or_another_column():
    with pytest.raises(ValueError, match=r"'1,234' in line 3 .* 1234.* 1\.234.*--decimal"):
        column_of(["5", "1,234"])
    with pytest.raises(ValueError, match="--decimal"):
        column_of(["5", "1.234"], ";")
    assert column_of(["1,234"], decimal=",") == [1.234]
    assert column_of(["1,234"], decimal=".") == [1234]
    assert values_of("x;y\n1.234;0,5\n")["x"] == [1234]
    assert values_of("x;y\n1.234;0.5\n")["x"] == [1.234]


def test_an_ambiguous_date_is_settled_by_an_option_or_another_column():
    with pytest.raises(ValueError, match=r"'01/02/2024' in line 2 .*--date-order"):
        column_of(["01/02/2024"])
    assert column_of(["01/02/2024"], date_order="mdy") == [dt.datetime(2024, 1, 2)]
    assert column_of(["01.02.2024"]) == [dt.datetime(2024, 2, 1)]
    assert column_of(["01.02.2024"], date_order="mdy") == [dt.datetime(2024, 1, 2)]
    assert column_of(["24/01/30"], date_order="ymd") == [dt.datetime(2024, 1, 30)]
    assert values_of("x,y\n01/02/2024,31/01/2024\n")["x"] == [dt.datetime(2024, 2, 1)]


def test_an_option_is_never_overruled_by_a_value_that_does_not_fit_it():
    with pytest.raises(ValueError, match=r"--date-order 'dmy', but has '01/13/2024' in line 3"):
        column_of(["01/02/2024", "01/13/2024"], date_order="dmy")
    with pytest.raises(ValueError, match=r"--decimal ',', but has '2\.5' in line 3"):
        column_of(["1.234", "2.5"], decimal=",")


def test_numbers_that_become_categories_are_pointed_out():
    write("data.csv", "x,y\n" + "1,1\n2,1\n3+,0\n" * 2)
    assert "categories, since it has '3+' in line 4" in train("data.csv --target y").err


def test_a_line_break_in_quotes_stays_and_later_lines_keep_their_numbers():
    sheet = sheet_of('x,y\n"a\nb",1\n\nc,2\n')
    assert sheet.cells("x").to_pylist() == ["a\nb", "c"]
    assert sheet.lines.load().to_pylist() == [2, 5]


def test_a_blank_row_among_the_data_is_reported():
    assert "after line 2" in sheet_of("x,y\n1,2\n,\n3,4\n").notes[0]
    assert not sheet_of('x,y\n"a\nb",2\nc,4\n,\n').notes


@pytest.mark.parametrize(
    "first", ["oslo,pending,", "oslo,<0.5,>9", "oslo,pending,pending", "x,kg,1"]
)
def test_a_first_row_with_stray_words_is_not_a_row_of_units(first):
    assert len(sheet_of(f"town,a,y\n{first}\nlima,1.5,2\nbern,2.5,3\n")) == 3


def test_a_firm_called_total_is_not_a_totals_row():
    assert column_of(["Shell", "BP", "Eni", "Total"]) == ["Shell", "BP", "Eni", "Total"]
    assert len(sheet_of("brand,wash,y\nShell,1,5\nBP,0,7\nEni,0,4\nTotal,1,6\n")) == 4


@pytest.mark.parametrize("label", ["Total sales", "GRAND TOTAL:", "Gesamtsumme", "2024 total"])
def test_a_last_row_that_adds_up_is_left_out(label):
    assert values_of(f"{CLEAN}{label},1234.25,2\n") == VALUES


def test_rows_may_stop_before_columns_that_are_mostly_empty():
    found = values_of("y,x,note,more\n1,5,late,\n2,6\n3,7,,\n4,8\n")
    assert (found["x"], found["note"]) == ([5, 6, 7, 8], ["late", None, None, None])


def test_lines_in_quotes_that_have_commas_are_not_taken_for_rows():
    found = values_of('x,y\nplain,1\n"Well, fine\nbut, late\nagain",2\n')
    assert found["x"] == ["plain", "Well, fine\nbut, late\nagain"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("x,y\n", "no rows"),
        ("x,y\n1,2\n3\n", "Line 3 has 1 field, but the header on line 1 has 2"),
        ("Title\nx,y\n1,2\n3,5,4\n", "Line 4 has 3 fields"),
        ('x,y\n1,"a\n2,b\n3,c\n', "Line 2 opens a quote"),
        ('x,y\n1,"a\n2,b\n3,"c"\n', "Line 2 opens a quote"),
        ('x,y\n1,a\n2,"cut of', "Line 3 opens a quote"),
        ('x,y\n1,a\n2,"big\n3,c\n4,pipe 12"\n5,d\n', "Line 3 opens a quote that takes in the rows"),
        ("x,y\n24/01/30,1\n24/02/15,1\n", "--date-order dmy or --date-order ymd"),
        ("x,x,y\n1,2,3\n", "'x' twice, in columns 1 and 2"),
        ("x;y\n1.5;1\n2.5;1\n3,5;1\n", "has '3,5' in line 4"),
        ("x,y\n2024-01-01,1\n2024-01-02,1\n2024-02-30,1\n", "dates, but has '2024-02-30'"),
        ("x,y\n13/01/2024,1\n14/01/2024,1\n01/15/2024,1\n", "dates, but has '01/15/2024'"),
        ("x,y\n1:02:10,1\n1:00:05,1\n59:30,1\n", "durations, but has '59:30'"),
        ('[{"x": 1, "y": 2}]', "holds JSON"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "Cannot read"),
        (pd.DataFrame(VALUES).to_parquet()[:-20], "as Parquet"),
        (zipped(train=CLEAN, test=CLEAN), "archive of 'train', 'test'"),
        (zipped(**{"[Content_Types].xml": ""}), "workbook"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_what_cannot_be_read_is_refused_by_its_cause(content, cause):
    with pytest.raises(ValueError, match=cause):
        values_of(content)


CELLS = st.text('ab1,;"\n\t |', max_size=5).map(str.strip)


@given(
    rows=st.lists(st.tuples(CELLS, CELLS.filter(bool)), min_size=1),
    separator=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    batch_size=st.sampled_from([2, 7, 1000]),
)
def test_whatever_pandas_writes_is_read_back(rows, separator, line_end, batch_size):
    frame = pd.DataFrame(rows, columns=["x", "y"])
    text = frame.to_csv(sep=separator, lineterminator=line_end, index=False)
    changes = {"BATCH_SIZE": batch_size, "_SIZE_PER_COLUMN": 1}
    with patch.multiple(csv_reader, **changes, _starts_with_units=lambda columns: False):
        reader = csv_reader.CsvReader(io.StringIO(text, newline=""), ["y"], None, False)
        cells, _ = reader.read(shows_progress=False)
    assert [(row["x"] or "", row["y"]) for row in cells.load().to_pylist()] == rows
