"""A fitted estimator, as `gbtrees.explain` takes it."""

from functools import partial
from typing import Any

import numpy as np

from gbtrees.estimators.arguments import offsets_of
from gbtrees.explain.subject import Subject
from gbtrees.explain.tasks import task_of


def subject_of(estimator: Any) -> Subject:
    fitted = estimator._fitted
    model, group_column = fitted.fit.model, getattr(estimator, "group_column", None)
    n_logits = len(model.link.base)
    return Subject(
        name=type(estimator).__name__,
        task=task_of(fitted.loss, fitted.output, n_logits, fitted.classes, fitted.settings),
        model=model,
        parameters=vars(fitted.fit.parameters) | dict(fitted.settings),
        history=estimator.history_,
        read=partial(estimator._read, fitted=fitted),
        read_offsets=partial(offsets_of, n_logits=n_logits, output=fitted.output),
        group_position=int(group_column) if isinstance(group_column, int | np.integer) else None,
        count_threads=estimator._count_threads,
    )
