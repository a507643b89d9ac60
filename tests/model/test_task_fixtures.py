import json

import pytest
from make_fixture import FIXTURES, read_rows
from make_task_fixture import NAMES, all_outputs
from numpy.testing import assert_allclose

import gbtrees
from gbtrees.model.file.container import VERSION

FOLDERS = [FIXTURES / f"v{version}" for version in range(1, VERSION + 1)]


def assert_as_recorded(model, folder, name):
    expected = json.loads((folder / "tasks.json").read_text())[name]
    found = all_outputs(model, read_rows(folder)[:8])
    assert found.keys() == expected.keys()
    for method, values in expected.items():
        assert_allclose(found[method], values, rtol=1e-12)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", NAMES)
def test_every_kind_of_stored_model_still_opens_and_predicts_the_same(folder, name):
    assert_as_recorded(gbtrees.load(folder / f"{name}.gbt"), folder, name)
