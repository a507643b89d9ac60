"""The terms of a model's linear scores, as a data frame."""

import pandas as pd

from gbtrees.explain.conditions import Conditions
from gbtrees.model.model import Model
from gbtrees.ops.features import SCORE


def linear_terms(model: Model) -> pd.DataFrame:
    features, rows = model.features, []
    conditions, starts = Conditions(features), features.term_starts.tolist()
    scores = [
        conditions.name(f) for f in range(len(features)) if features.definitions[f, 0] == SCORE
    ]
    for feature in range(len(starts) - 1) if scores else ():
        terms = features.terms[:, starts[feature] : starts[feature + 1]]
        if not terms.any():
            continue
        name, buckets = conditions.name(feature), conditions.buckets(feature)
        for score, own in zip(scores, terms.astype(float), strict=True):
            rows += [(score, name, feature, *one, own[bucket]) for bucket, one in buckets.items()]
    frame = pd.DataFrame(
        rows, columns=["score", "feature", "part", "up_to", "levels", "term"], dtype=object
    )
    frame["part"] = frame.groupby(["score", "feature"])["part"].transform(
        lambda f: pd.factorize(f)[0]
    )
    return frame.astype({"part": int, "term": float}).sort_values(
        "score", kind="stable", ignore_index=True
    )
