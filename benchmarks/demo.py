"""Fit a raw table with text columns and blanks, beside scikit-learn's gradient boosting."""

import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.libraries import prepare
from benchmarks.report import print_table
from datasets import load_credit
from gbtrees import GBTreesClassifier


def main() -> None:
    table = load_credit()
    print(
        f"Predicting the credit status of {len(table):,} loan applicants from {table.X.shape[1]} "
        f"columns ({table.X.select_dtypes(exclude='number').shape[1]} of text), "
        f"with {table.X.isna().sum().sum()} blank cells.",
        flush=True,
    )
    contenders = {
        "gbtrees": (GBTreesClassifier(verbose=1, random_state=0), table),
        "HistGradientBoosting": (
            HistGradientBoostingClassifier(random_state=0),
            prepare("sklearn_hgb", table),
        ),
    }
    scores = []
    for name, (model, data) in contenders.items():
        train, test = data.split(seed=0)
        chances = model.fit(train.X, train.y).predict_proba(test.X)[:, 1]
        loss, auc = log_loss(test.y, chances), roc_auc_score(test.y, chances)
        scores.append((name, loss, auc, model.score(test.X, test.y)))
    columns = ["model", "log loss (lower is better)", "ROC AUC", "accuracy"]
    print_table("Test scores, with default settings", pd.DataFrame(scores, columns=columns))


if __name__ == "__main__":
    main()
