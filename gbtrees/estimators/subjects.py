"""A fitted estimator, as `gbtrees.explain` takes it."""

from functools import partial
from typing import Any

import numpy as np

from gbtrees.backends.cluster.partitions import is_collection
from gbtrees.estimators.arguments import Given, offsets_of
from gbtrees.explain.subject import Subject
from gbtrees.explain.tasks import task_of


def subject_of(estimator: Any) -> Subject:
    fitted = estimator._fitted
    model, group_column = fitted.fit.model, getattr(estimator, "group_column", None)
    n_logits = len(model.link.base)
    task = task_of(fitted.loss, fitted.output, n_logits, fitted.classes, fitted.settings)
    return Subject(
        name=type(estimator).__name__,
        task=task._replace(target_names=fitted.target_names),
        model=model,
        parameters=dict(fitted.settings)
        | vars(fitted.fit.parameters)
        | ({"ndcg_at": estimator.ndcg_at} if hasattr(estimator, "ndcg_at") else {}),
        history=estimator.history_,
        read=lambda X: estimator._read(in_memory(X), fitted),
        read_offsets=partial(offsets_of, n_logits=n_logits, output=fitted.output),
        check_scored=lambda X, y, offset: estimator._check_scored(Given(X, y, offset=offset)),
        group_position=int(group_column) if isinstance(group_column, int | np.integer) else None,
        count_threads=estimator._count_threads,
        profile=fitted.fit.profile,
        read_groups=lambda X, groups: estimator._with_groups(Given(X, None, groups=groups)).groups,
    )


def in_memory(X: Any) -> Any:
    """`X`, unless it is a Dask collection, which may be too large to gather unasked."""
    if is_collection(X):
        raise TypeError(
            "X is a Dask collection, but explanations, intervals and sets need rows in memory. "
            "Pass X.compute(), or a part such as X.partitions[0].compute()."
        )
    return X
