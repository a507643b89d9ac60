"""What a model predicts, and what to call it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.targets import read_columns, read_labels
from gbtrees.losses.base import Output
from gbtrees.losses.outputs import outputs
from gbtrees.ops.buckets import Array

PROBABILITY = "probability"

_METRICS = {
    "squared_error": "RMSE",
    "absolute_error": "mean absolute error",
    "huber": "Huber loss",
    "quantile": "pinball loss",
    "rmsle": "RMSLE",
    "mape": "mean absolute relative error",
    "poisson": "Poisson deviance",
    "gamma": "gamma deviance",
    "tweedie": "Tweedie deviance",
    "log_loss": "log loss",
    "lambdamart": "1 - NDCG",
}
_RAW_NAMES = {"exp": "log prediction", "expm1": "log(1 + prediction)", "share": "log-odds"}
# The title, and the names of the raw and the final prediction. These do not estimate `y`.
_INDIRECT = {
    "lambdamart": ("Ranking", "score", "score"),
    "cox": ("Survival", "log hazard ratio", "log hazard ratio"),
    "aft": ("Survival", "log median time", "median time"),
}


class Task(NamedTuple):
    title: str
    raw_name: str  # of the units that SHAP values are in
    predicted_name: str
    loss: str
    output: Output
    labels: list[Any]  # of the classes, quantiles or targets
    n_logits: int
    classes: Array | None
    quantiles: list[float]  # those that the outputs estimate, if they do
    target_names: Sequence[str] = ()
    sign: int = 1  # two classes share one logit; -1 makes it that of the first

    @property
    def outputs(self) -> list[Any]:
        """A label for each logit."""
        return self.labels[:: self.sign][-self.n_logits :]

    @property
    def metric(self) -> str:
        """What the history records."""
        return _METRICS.get(self.loss, f"{self.loss} loss")

    @property
    def estimates_y(self) -> bool:
        """Whether a row's prediction can be compared with its target."""
        return self.loss not in _INDIRECT

    @property
    def has_link(self) -> bool:
        return self.raw_name != self.predicted_name

    @property
    def picks_one_class(self) -> bool:
        return self.output == "softmax"

    def qualified(self, name: str, k: int) -> str:
        """`name`, and which output is meant, where that could be in doubt."""
        if self.outputs == self.quantiles:
            return f"{name} of quantile {self.outputs[k]}"
        if len(self.outputs) == 1:
            return name + f" of {self.outputs[k]}" * (self.classes is not None)
        return f"{name} of {'' if self.picks_one_class else 'target '}{self.outputs[k]}"

    def respond(self, raw: Array) -> Array:
        """Final predictions in the shape of `raw`. For two classes, one's chance."""
        return outputs(raw, self.output).reshape(len(raw), -1)[:, -raw.shape[1] :]

    def observe(self, y: Any, n_rows: int) -> Array:
        """`y` as what `respond` estimates, ``[row, output]``."""
        n_outputs = len(self.outputs)
        if not self.estimates_y:
            raise ValueError(
                f"This plot compares predictions with y, which the {self.predicted_name} of "
                f"loss={self.loss!r} does not estimate row by row. Use score(X, y)."
            )
        if self.classes is not None and (self.picks_one_class or n_outputs == 1):
            codes = read_labels(y, self.classes, n_rows, "y")
            meant = np.arange(len(self.classes))[:: self.sign][-n_outputs:]
            return (codes[:, None] == meant).astype(np.float64)
        observed = read_columns(y, n_rows, "y", self.target_names).reshape(n_rows, -1)
        n_targets = 1 if self.output == "sorted" else n_outputs
        if observed.shape[1] != n_targets:
            raise ValueError(f"y has {observed.shape[1]} column(s), but had {n_targets} in fit.")
        return np.broadcast_to(observed, (n_rows, n_outputs))


def task_of(
    loss: str, output: Output, n_logits: int, classes: Array | None, settings: Mapping[str, Any]
) -> Task:
    labels: list[Any] = list(range(n_logits))
    quantiles = np.atleast_1d(settings.get("quantile", ())).tolist()
    if classes is not None:
        labels = list(classes) if classes.dtype.kind in "Mm" else classes.tolist()
        noun = "labels" if output == "sigmoid" and n_logits > 1 else "classes"
        raw_name = "logit" if output == "softmax" else "log-odds"
        names = f"Classification, {len(classes)} {noun}", raw_name, PROBABILITY
    elif loss in _INDIRECT:
        names = _INDIRECT[loss]
    else:
        several = f", {n_logits} {'quantiles' if output == 'sorted' else 'targets'}"
        raw_name = _RAW_NAMES.get(output, "prediction")
        names = "Regression" + several * (n_logits > 1), raw_name, "prediction"
        labels = quantiles if len(quantiles) == n_logits else labels
    return Task(*names, loss, output, labels, n_logits, classes, quantiles)
