import io
import json
import pickle

import pandas as pd
import pytest
from make_fixture import FIXTURES, outputs, read_rows
from make_pickle_fixture import X, public_objects
from numpy.testing import assert_allclose

import gbtrees
from gbtrees.model.file.container import VERSION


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


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_pickles_of_the_other_public_classes_still_open(version):
    found = pickle.loads((FIXTURES / f"v{version}/others.pickle").read_bytes())
    folds, shap, moved = found["folds"], found["shap"], pd.DataFrame(X[:, ::-1], columns=[5, 7])
    assert_allclose(folds.predict_proba(moved), found["probabilities"], rtol=1e-12)
    assert_allclose(shap.values, folds.models[0].shap_values(X[:3]).values, atol=1e-12)
    assert shap.data.to_dict("list") == {"x0": [0, 1, 2], "x1": ["0", "1", "2"]}
    logits = gbtrees.ops.training_predict(found["ensemble"], [0, 0], [-1, -1], [[4, 5]], 1)[0]
    assert logits.tolist() == [[-0.5], [1.0]]
    assert (found["cluster"].workers, found["table"].vocabulary_size) == (3, 10)


def test_a_pickle_names_only_public_classes():
    modules = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Unpickler(io.BytesIO(pickle.dumps(public_objects()))).load()
    assert {name for name in modules if "gbtrees" in name} == {"gbtrees", "gbtrees.embedding"}
