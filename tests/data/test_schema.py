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
