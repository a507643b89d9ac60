"""The stored form of a schema is fixed, and anything else is refused."""

import json

import pytest

from gbtrees.data.schema import Column, Schema

TOWN = {"name": "town", "kind": "category", "origin": 0, "levels": ["bern", "oslo"]}
WHEN = {"name": "when", "kind": "datetime", "origin": -5, "levels": []}


def test_the_stored_form_round_trips():
    stored = {"named": True, "columns": [TOWN, WHEN]}
    columns = (Column("town", "category", 0, ("bern", "oslo")), Column("when", "datetime", -5))
    assert Schema.from_dict(stored) == Schema(columns, True)
    assert json.loads(json.dumps(Schema(columns, True).to_dict())) == stored


@pytest.mark.parametrize(
    "columns",
    [
        None,
        [],
        [None],
        [TOWN, TOWN],
        [TOWN | {"levels": ["b", "a"]}],
        [TOWN | {"levels": [1]}],
        [TOWN | {"origin": 1}],
        [WHEN | {"levels": ["a"]}],
        [WHEN | {"kind": "colour"}],
        [WHEN | {"origin": 2**63}],
        [WHEN | {"origin": 1.0}],
    ],
)
def test_a_damaged_schema_is_refused(columns):
    with pytest.raises(ValueError, match="Invalid schema"):
        Schema.from_dict({"named": True, "columns": columns})


@pytest.mark.parametrize("names", [["a", "town", "b"], ["x0", "x1", "x2"]])
def test_plain_numbers_are_stored_by_name_alone(names):
    columns = [Column(name, "number") for name in names]
    columns[1] = Column(names[1], "category", levels=("bern", "oslo"))
    schema = Schema(tuple(columns), named=True)
    stored = json.loads(json.dumps(schema.to_dict()))
    assert len(stored["columns"]) == 1
    assert Schema.from_dict(stored) == Schema.from_dict(schema.to_dict(is_compact=False)) == schema


@pytest.mark.parametrize(
    "fields",
    [
        {"names": ["a", "town"], "positions": [0]},
        {"names": ["a", "town"], "positions": [-1]},
        {"names": ["a", "town"], "positions": []},
        {"names": ["town", "town"], "positions": [1]},
        {"names": 2**40, "positions": [1]},
    ],
    ids=str,
)
def test_a_misplaced_column_is_refused(fields):
    with pytest.raises(ValueError, match="Invalid schema"):
        Schema.from_dict({"named": True, "columns": [TOWN], **fields})


@pytest.mark.parametrize("vocabulary", ["caseless", "cased", "open", "exact"])
@pytest.mark.parametrize("levels", [("Aa", "aa ", "none", "é", "ﬁ"), ("1", "2.5")], ids=str)
def test_texts_get_the_same_codes_together_as_alone(levels, vocabulary):
    column = Column("a", "category", levels=levels, vocabulary=vocabulary)
    texts = [*levels, "AA", " Aa", "aa", "None", "NA", "", "É", "fi", "FI", "1.0", "True", "new"]
    assert column.codes_of(texts) == list(map(column.code_of, texts))
