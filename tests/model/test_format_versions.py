import json
import pickle

import pytest
from make_fixture import FIXTURES, outputs, read_rows

import gbtrees
from gbtrees.model.container import VERSION


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("name", ["classifier", "regressor"])
@pytest.mark.parametrize("suffix", ["gbt", "pickle"])
def test_every_format_version_still_opens_and_predicts_the_same(version, name, suffix):
    folder = FIXTURES / f"v{version}"
    path = folder / f"{name}.{suffix}"
    model = gbtrees.load(path) if suffix == "gbt" else pickle.loads(path.read_bytes())
    expected, rows = json.loads((folder / f"{name}.json").read_text()), read_rows(folder)
    assert type(model).__name__ == f"GBTrees{name.title()}"
    assert model.get_params()["derived_features"] is True
    assert outputs(model, rows) == expected
    assert outputs(model, rows[:3]) == {method: values[:3] for method, values in expected.items()}
