"""What a fitted model predicts, and what to call it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gbtrees.data.inputs.targets import read_columns, read_labels, read_offsets
from gbtrees.ops.arrays import Array
from gbtrees.tasks.conventions import Conventions
from gbtrees.tasks.kappa import CutPoints
from gbtrees.tasks.losses import LOSSES
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.outputs import Identity, Output


class Task(NamedTuple):
    """The defaults are those of a model whose raw prediction is all that is wanted."""

    loss: str = "squared_error"
    output: Output = Identity()
    n_logits: int = 1
    classes: Array | None = None
    settings: Mapping[str, Any] = {}  # the parameters that shaped the loss
    roles: Mapping[str, list[str]] = {}  # names of the columns that are not features
    sign: int = 1  # two classes share one logit; -1 makes it that of the first
    conventions: Conventions = Conventions()
    cut_points: CutPoints | None = None  # by which a class is predicted, if not as the likeliest

    @property
    def loss_class(self) -> type[Loss]:
        return find_loss(self.loss, self.output.name)[0]

    def make_loss(self, **parameters: Any) -> Loss:
        """Return the loss, to score with. `parameters` are those that a model does not keep."""
        loss = self.loss_class.from_parameters({**parameters, **self.settings})
        if self.classes is None:
            return loss
        return loss.for_multilabel() if self.is_multilabel else loss.for_classes(len(self.classes))

    @property
    def target_names(self) -> list[str]:
        return self.roles.get("target", [])

    @property
    def n_targets(self) -> int:
        """The columns of a numeric `y`. Several quantiles share one."""
        return self.output.n_targets(self.n_logits)

    @property
    def is_multilabel(self) -> bool:
        return self.output.has_classes and not self.output.picks_one_class and self.n_targets > 1

    @property
    def n_predictions(self) -> int:
        """The columns of `respond`. The parameters of a distribution give one, its mean."""
        return 1 if self.output.parameter_names else self.n_logits

    @property
    def has_output_axis(self) -> bool:
        """Whether SHAP values have a last axis, by target, quantile, class or parameter."""
        return self.n_logits > 1 or self.output.sorts_logits

    @property
    def quantiles(self) -> list[float]:
        """Those that the outputs estimate, if they do."""
        return np.atleast_1d(self.settings.get("quantile", ())).tolist()

    @property
    def ranks(self) -> Array | None:
        """The place of each class in their order, if the model knows of one."""
        ranks = self.settings.get("ranks", self.cut_points and self.cut_points.ranks)
        return None if ranks is None else np.array(ranks)

    @property
    def labels(self) -> list[Any]:
        """The classes, the quantiles, the parameters, or the positions of the targets."""
        if self.output.parameter_names:
            return list(self.output.parameter_names)
        if (classes := self.classes) is not None:
            return list(classes if classes.dtype.kind in "Mm" else classes.tolist())
        return self.quantiles if len(self.quantiles) == self.n_logits else [*range(self.n_logits)]

    @property
    def outputs(self) -> list[Any]:
        """A label for each logit."""
        return self.labels[:: self.sign][-self.n_logits :]

    @property
    def title(self) -> str:
        problem = self.loss_class.problem.capitalize()
        if self.classes is not None:
            noun = "labels" if self.is_multilabel else "classes"
            noun = noun if self.ranks is None else "ordered classes"
            return f"{problem}, {len(self.classes)} {noun}"
        if self.n_targets > 1:
            return f"{problem}, {self.n_targets} targets"
        return f"{problem}, {self.n_logits} quantiles" if len(self.quantiles) > 1 else problem

    def qualified(self, name: str, k: int) -> str:
        """Return `name`, and that output `k` is meant, where that could be in doubt."""
        if self.output.parameter_names:
            return self.outputs[k] if name == self.output.raw_name else name
        if self.outputs == self.quantiles:
            return f"{name} of quantile {self.outputs[k]}"
        if self.classes is not None and not self.is_multilabel:
            return f"{name} of {self.outputs[k]}"
        return f"{name} of target {self.outputs[k]}" if self.n_targets > 1 else name

    def predictions(self, raw: Array) -> Array:
        """Return what `predict` gives: numbers, or labels."""
        if self.cut_points is not None and self.classes is not None:
            return self.classes[self.cut_points.choose(self.output.inverse_link(raw))]
        threshold = self.conventions.threshold
        return self.output.predictions(raw - threshold if threshold else raw, self.classes)

    def respond(self, raw: Array) -> Array:
        """Return final predictions, ``[row, output]``. For two classes, one's chance."""
        return self.output.inverse_link(raw)[:, -self.n_logits :]

    def observe(self, y: Any, n_rows: int) -> Array:
        """Return `y` as what `respond` estimates, ``[row, output]``."""
        if not self.output.estimates_y:
            raise ValueError(
                f"This plot compares predictions with y, which the {self.output.predicted_name} of "
                f"loss={self.loss!r} does not estimate row by row. Use score(X, y)."
            )
        if self.classes is not None and not self.is_multilabel:
            codes = read_labels(y, self.classes, n_rows, "y")
            output_codes = np.arange(len(self.classes))[:: self.sign][-self.n_logits :]
            return (codes[:, None] == output_codes).astype(np.float64)
        observed = read_columns(y, n_rows, "y", self.target_names).reshape(n_rows, -1)
        if observed.shape[1] != self.n_targets:
            raise ValueError(
                f"y has {observed.shape[1]} column(s), but had {self.n_targets} in fit."
            )
        return observed.repeat(self.n_logits, axis=1) if self.output.sorts_logits else observed

    def read_offsets(self, offset: Any, n_rows: int, suffix: str = "") -> Array | None:
        """Quantiles share one offset; to give all classes the same one would change nothing."""
        offsets = read_offsets(offset, n_rows, self.n_targets, f"offset{suffix}")
        if offsets is not None and self.output.picks_one_class and offsets.shape[1] == 1:
            raise ValueError(
                f"offset{suffix} must have a column for each of the {self.n_logits} classes."
            )
        if offsets is not None and (shares := self.output.offset_shares()) is not None:
            return offsets * shares
        if offsets is not None and self.conventions.replaced_base:
            return offsets - np.array(self.conventions.replaced_base)
        return offsets


def find_loss(name: str, output_name: str) -> tuple[type[Loss], Output]:
    """Return the loss and the output that a model file names, or raise ValueError."""
    for loss in LOSSES:
        for output in (loss.output, *loss.other_outputs):
            if loss.name == name and output.name == output_name:
                return loss, output
    raise ValueError(f"No loss {name!r} with the output {output_name!r} is known.")
