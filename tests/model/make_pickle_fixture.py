"""Pickle the public classes that are not estimators: ``python tests/model/make_pickle_fixture.py``.

Run it with the oldest NumPy, whose pickles the newer ones open. As with `make_fixture`, never
rewrite that of a released version.
"""

import pickle

import numpy as np
import pandas as pd
from make_fixture import FIXTURES

import gbtrees
from gbtrees.model.file.container import VERSION

X = np.c_[np.arange(40.0), np.arange(40) % 3]
STUMP = {
    "left": [1, -1, -1],
    "right": [2, -1, -1],
    "feature": [0, -1, -1],
    "threshold": [4, 0, 0],
    "is_equality": [False] * 3,
    "value": [[0.0], [-1.0], [2.0]],
}


def public_objects():
    options = {"n_estimators": 2, "categorical_features": [1], "class_weight": "balanced"}
    model, frame = gbtrees.GBTreesClassifier(**options), pd.DataFrame(X, columns=[7, 5])
    folds = gbtrees.cross_fit(model, frame, X[:, 0] > 29, cv=2)
    return {
        "folds": folds,
        "probabilities": folds.predict_proba(X),
        "shap": folds.models[0].shap_values(X[:3]),
        "ensemble": gbtrees.TreeEnsemble.from_dict({"trees": [STUMP], "tree_weights": [0.5]}),
        "cluster": gbtrees.ClusterSpec("CUSTOM", workers=3),
        "table": gbtrees.embedding.TableConfig("users", 10, 2),
    }


if __name__ == "__main__":
    (FIXTURES / f"v{VERSION}/others.pickle").write_bytes(pickle.dumps(public_objects(), protocol=4))
