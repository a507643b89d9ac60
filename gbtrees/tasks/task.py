"""What a fitted model predicts, and what to call it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.inputs.targets import read_columns, read_labels, read_offsets
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.base import Output
from gbtrees.tasks.losses.outputs import outputs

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
    """The defaults are those of a model whose raw prediction is all that is wanted."""

    loss: str = "squared_error"
    output: Output = "identity"
    n_logits: int = 1
    classes: Array | None = None
    settings: Mapping[str, Any] = {}  # the parameters that shaped the loss
    roles: Mapping[str, list[str]] = {}  # names of the columns that are not features
    sign: int = 1  # two classes share one logit; -1 makes it that of the first

    @property
    def target_names(self) -> list[str]:
        return self.roles.get("target", [])

    @property
    def is_multilabel(self) -> bool:
        return self.output == "sigmoid" and self.n_logits > 1

    @property
    def n_targets(self) -> int:
        """The columns of a numeric `y`. Several quantiles share one."""
        return 1 if self.output == "sorted" else self.n_logits

    @property
    def quantiles(self) -> list[float]:
        """Those that the outputs estimate, if they do."""
        return list(np.atleast_1d(self.settings.get("quantile", ())).tolist())

    @property
    def labels(self) -> list[Any]:
        """The classes, the quantiles, or the positions of the targets."""
        if (classes := self.classes) is not None:
            return list(classes if classes.dtype.kind in "Mm" else classes.tolist())
        return self.quantiles if len(self.quantiles) == self.n_logits else [*range(self.n_logits)]

    @property
    def title(self) -> str:
        return self._names[0]

    @property
    def raw_name(self) -> str:
        """The name of the prediction before the link, in whose units SHAP values are."""
        return self._names[1]

    @property
    def predicted_name(self) -> str:
        return self._names[2]

    @property
    def _names(self) -> tuple[str, str, str]:
        if self.classes is not None:
            noun = "labels" if self.is_multilabel else "classes"
            raw_name = "logit" if self.output == "softmax" else "log-odds"
            return f"Classification, {len(self.classes)} {noun}", raw_name, PROBABILITY
        several = f", {self.n_logits} {'quantiles' if self.output == 'sorted' else 'targets'}"
        title = "Regression" + several * (self.n_logits > 1)
        raw_name = _RAW_NAMES.get(self.output, "prediction")
        return _INDIRECT.get(self.loss, (title, raw_name, "prediction"))

    def predictions(self, raw: Array) -> Array:
        """Return what `predict` gives: numbers, or the most probable labels."""
        if self.classes is None:
            return outputs(raw, self.output)
        if self.output == "softmax":
            return np.asarray(self.classes[raw.argmax(axis=1)])
        is_likely = (raw > 0).astype(np.int64)
        return is_likely if raw.shape[1] > 1 else self.classes[is_likely[:, 0]]

    def centres(self, raw: Array) -> Array:
        """Return a column for each target or class. Several quantiles give their middle one."""
        if self.output == "sorted":
            return np.asarray(np.median(raw, axis=1, keepdims=True))
        return outputs(raw, self.output).reshape(len(raw), -1)

    def read_offsets(self, offset: Any, n_rows: int, suffix: str = "") -> Array | None:
        """Quantiles share one offset; to give all classes the same one would change nothing."""
        offsets = read_offsets(offset, n_rows, self.n_targets, f"offset{suffix}")
        if offsets is not None and self.output == "softmax" and offsets.shape[1] == 1:
            raise ValueError(
                f"offset{suffix} must have a column for each of the {self.n_logits} classes."
            )
        return offsets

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
        """Return `name`, and which output is meant, where that could be in doubt."""
        if self.outputs == self.quantiles:
            return f"{name} of quantile {self.outputs[k]}"
        if len(self.outputs) == 1:
            return name + f" of {self.outputs[k]}" * (self.classes is not None)
        return f"{name} of {'' if self.picks_one_class else 'target '}{self.outputs[k]}"

    def respond(self, raw: Array) -> Array:
        """Final predictions in the shape of `raw`. For two classes, one's chance."""
        return outputs(raw, self.output).reshape(len(raw), -1)[:, -raw.shape[1] :]

    def observe(self, y: Any, n_rows: int) -> Array:
        """Return `y` as what `respond` estimates, ``[row, output]``."""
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
        n_targets = self.n_targets
        if observed.shape[1] != n_targets:
            raise ValueError(f"y has {observed.shape[1]} column(s), but had {n_targets} in fit.")
        return np.broadcast_to(observed, (n_rows, n_outputs))
