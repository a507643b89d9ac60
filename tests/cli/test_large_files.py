"""A file that is read in batches, and kept on disk, gives what it gives when it is read whole."""

import gzip
from pathlib import Path

import pandas as pd
import pytest
from commanding import refusal, run, train, write
from samples import mixed_frame

from gbtrees.cli import csv_reader, files
from gbtrees.data.disk import sources, spool


@pytest.fixture
def shrink(monkeypatch):
    def patch():
        monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 2000)
        monkeypatch.setattr(sources, "_DELAY", 1000)
        monkeypatch.setattr(csv_reader, "BATCH_SIZE", 4000)
        monkeypatch.setattr(csv_reader, "_SIZE_PER_COLUMN", 1)
        monkeypatch.setattr(files, "batch_rows", lambda n_columns: 70)

    return patch


def frame():
    X, y = mixed_frame(400)
    notes = [f'line {i % 3}\r\nsaid "{i % 5}", twice\n' for i in range(len(y))]
    return X.assign(note=notes, id=[f"={i}" if i % 90 == 89 else f" {i}" for i in range(400)], y=y)


def european(X):
    text = X.to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y", lineterminator="\r\n"
    )
    totals = f";Total;;;;{X.noise.sum()};;;\r\n"
    return gzip.compress(f"Visits\r\n\r\n{text}{totals}".encode("utf-16"))


SAVED = {
    "csv": lambda X: X.to_csv(index=False),
    "european": european,
    "a stray quote and a late accent": lambda X: (
        X.to_csv(index=False).replace("doha", '5" pipe', 1) + "1,Zürich,s1,guest,,3,,7,2\n"
    ).encode("cp1252"),
    "parquet": lambda X: X.to_parquet(),
}


@pytest.mark.parametrize("form", SAVED)
def test_the_model_the_output_and_the_notes_are_the_same(form, shrink):
    def outcome():
        said = train("data --target y --id id").err.split("Saved")[0]
        run("predict m.gbt data --id id --output out.parquet")
        return said, run("predict m.gbt data --id id"), run("evaluate m.gbt data")

    write("data", SAVED[form](frame()))
    whole, model = outcome(), Path("m.gbt").read_bytes()
    shrink()
    assert outcome() == whole
    assert Path("m.gbt").read_bytes() == model


def test_a_fault_in_a_late_batch_names_its_line_and_writes_nothing(shrink):
    rows = "".join(f"{i},{i % 7}\n" for i in range(2000))
    write("data", f"x,y\n{rows}")
    train("data --target y --task regression")
    shrink()
    write("data", f"x,y\n{rows}\nmany,1\n{rows}")
    assert "'many' in line 2003" in refusal("predict m.gbt data")
    write("data", f"x,y\n{rows}1,2,3\n{rows}")
    assert "Line 2002 has 3 fields" in refusal("predict m.gbt data --output out.csv")


def test_a_later_batch_may_not_change_the_decimal_mark(shrink):
    points = "1.5;2\n2.5;3\n" * 500
    write("data", f"x;y\n{points}")
    train("data --target y")
    shrink()
    write("data", f"x;y\n{points}{points.replace('.', ',')}")
    assert "as in --decimal '.', but has '1,5' in line 1002" in refusal("predict m.gbt data")


def test_a_file_with_another_order_of_dates_is_read_only_when_told(shrink):
    def dated(pattern, days):
        return "day,y\n" + "".join(f"{pattern.format(d, 1 + d % 5)},{d}\n" for d in days)

    write("data", dated("{1:02}/{0:02}/2020", [*range(1, 29)] * 20))
    train("data --target y --task regression")
    write("later", dated("{0:02}/{1:02}/2020", [*range(1, 12)] * 80 + [25]))
    whole = run("predict m.gbt later --date-order dmy")
    assert "--date-order" in refusal("predict m.gbt later")
    shrink()
    assert run("predict m.gbt later --date-order dmy") == whole


def test_a_folders_keys_are_typed_and_its_files_are_safe_and_alike():
    X = frame()[["income", "y"]].assign(year=[2000, 2001] * 200)
    X.to_parquet("folder", partition_cols=["year"])
    assert "(number: 2)" in train("folder --target y").err
    assert "in the folder of data" in refusal("predict m.gbt folder --output folder/out.parquet")
    X.rename(columns={"income": "Income"}).drop(columns="year").to_parquet(
        "folder/year=2001/z.parquet"
    )
    assert "differ in the columns ['Income', 'income']" in refusal("predict m.gbt folder")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz"])
def test_the_output_is_compressed_as_its_name_says(suffix, shrink):
    write("data", frame()[["income", "y"]].to_parquet())
    train("data --target y")
    shrink()
    run(f"predict m.gbt data --output out.csv.{suffix}")
    assert pd.read_csv(f"out.csv.{suffix}").shape == (400, 1)
