"""What the commands write stays text, with one row out for each row in."""

import csv
import io
from pathlib import Path

import pandas as pd
import pytest
import yaml
from commanding import refusal, run, train, write

TRAINING = "a,b,label\n" + "1,2,yes\n3,4,no\n" * 30


def written(options="", text=None):
    write("train.csv", TRAINING)
    train("train.csv --target label")
    if text is not None:
        write("new.csv", text)
    run(f"predict m.gbt new.csv -o out.csv {options}")
    return list(csv.reader(io.StringIO(Path("out.csv").read_bytes().decode(), newline="")))


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1,2\n,\n3,4\n",
        "a,b\r\n,\r\n\r\n1,2\r\n,\r\n\r\n",
        'a,b\n"",""\n \n , \n,\n',
        "a\tb\n1\t2\n\t\n\n3\t4\n",
        'a;b;note\n1;2;"two\nlines"\n;;\n\n3;4;x\n',
    ],
)
def test_a_row_of_missing_values_is_answered_and_a_blank_line_is_not(text):
    assert len(written(text=text)) == 1 + 3


def test_a_blank_line_among_the_values_of_one_column_is_a_missing_value():
    write("train.csv", "a,label\n" + "1,yes\n3,no\n" * 30)
    train("train.csv --target label")
    write("new.csv", "a\n1\n\n3\n\n")
    assert len(run("predict m.gbt new.csv").frame()) == 3


@pytest.mark.parametrize(
    "ids", [[" a", "b  ", " "], ["a\rb", " c ", "d\ne", 'f,"g'], ["-5", "+1e3"]]
)
@pytest.mark.parametrize("is_parquet", [False, True])
def test_ids_are_copied_as_written(ids, is_parquet):
    frame = pd.DataFrame({"a": 1, "id": ids, "b": 2})
    if is_parquet:
        frame.to_parquet("new.csv")
    else:
        frame.to_csv("new.csv", index=False, lineterminator="\r\n")
    assert [row[0] for row in written("--id id")] == ["id", *ids]


def test_padding_that_the_header_has_too_is_only_layout():
    assert written("--id id", "a, id, b\n1, x7, 2\n")[1][0] == "x7"


def test_no_id_name_or_label_is_a_formula():
    ids = ["=1+1", "+A1", "-2+3", "@SUM(1)", "\t=2"]
    pd.DataFrame({"=id": ids * 8, "a": [1, 2] * 20, "y": ["=yes", "-"] * 20}).to_csv("d.csv")
    train("d.csv --target y --id =id")
    outcome = run("predict m.gbt d.csv --id =id")
    rows = list(csv.reader(io.StringIO(outcome.out)))
    assert [row[0] for row in rows[:6]] == ["'" + text for text in ["=id", *ids]]
    assert [row[1] for row in rows[1:3]] == ["'=yes", "-"] and "formulas" in outcome.err
    run("predict m.gbt d.csv --id =id -o out.parquet")
    assert list(pd.read_parquet("out.parquet")["=id"][:5]) == ids


def test_a_manifest_keeps_dollars_and_short_words_as_text():
    text = run("manifest n --target 'a$(HOME)$$b' --model m.gbt --name y --volume 1e3").out
    (container,) = yaml.safe_load(text)["spec"]["job"]["spec"]["containers"]
    assert "--target=a$$(HOME)$$$$b" in container["command"]
    assert all(quoted in text for quoted in ("- 'n'", "name: 'y'", "claimName: '1e3'"))
    assert "- $(DASK_WORKER_NAME)" in text


def test_a_column_of_ids_is_left_out_and_not_asked_for():
    write(
        "train.csv", "email,a,y\n" + "".join(f"u{i}@x.org,{i % 7},{i % 7}.5\n" for i in range(50))
    )
    assert "Left out as ids: 'email'" in train("train.csv --target y").err
    write("new.csv", "a\n3\n")
    assert len(run("predict m.gbt new.csv").frame()) == 1
    assert "not seen" not in run("predict m.gbt train.csv").err


LIMITS = {
    "line 1 is longer than the limit of 1 MiB": lambda: "c," * 10**6 + "label\n1\n",
    "line 2 is longer than the limit of 1 MiB": lambda: "t\nlabel," + "c" * 2**21 + "\n1,2\n",
    "more than the limit of 131,072": lambda: "c," * 2**17 + "label\n1\n",
    "Line 62 has a cell or a row longer": lambda: TRAINING + "x" * 2**25 + ",1,no\n",
    "limit of 16 MiB": lambda: TRAINING + '"' + ("x" * 9999 + "\n") * 2000 + '",1,no\n',
}


@pytest.mark.parametrize("words", LIMITS)
def test_a_header_or_a_cell_past_its_limit_is_refused_by_name(words):
    write("big.csv", LIMITS[words]())
    assert words in refusal("train big.csv --target label --model m.gbt")


def test_aliases_cannot_stand_for_more_than_a_job_file_may_hold():
    write("job.yaml", f"parameters:\n  categorical_features: [&a {'x' * 900}{', *a' * 20_000}]\n")
    assert "aliases stand for more" in refusal("manifest d --target y --model m --config job.yaml")
