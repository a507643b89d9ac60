"""How much each input column matters to a model."""

from typing import Any

import numpy as np
import pandas as pd

from gbtrees.data.accepts import check, one_of
from gbtrees.explain.shap.explainer import explainer_of
from gbtrees.explain.subject import Subject
from gbtrees.features.catalog import source_shares
from gbtrees.ops.trees.ensemble import FEATURE


def importances(subject: Subject, kind: str, X: Any = None) -> pd.Series:
    """By column name, the largest first."""
    model = subject.model
    if (check("kind", kind, one_of("gain", "split", "shap")) == "shap") == (X is None):
        raise ValueError('kind="shap" needs the rows X to average over, and no other kind takes X.')
    if kind == "shap":
        values = explainer_of(model).mean_sizes(subject.read(X), subject.count_threads)
    elif kind == "gain":
        values = model.column_gains()
        values = values / (values.sum() or 1)
    else:
        tested = model.trees.nodes[:, FEATURE]
        counts = np.bincount(tested[tested >= 0], minlength=len(model.features))
        values = counts @ source_shares(model.features, model.column_gains())
    series = pd.Series(values, pd.Index(subject.schema.names, name="column"), float, name=kind)
    return series.sort_values(ascending=False, kind="stable")
