"""Gradient-boosted trees for classes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags

from gbtrees.backends.cluster.partitions import computed
from gbtrees.data.slices import Slices
from gbtrees.data.targets import has_columns, learn_labels, read_columns, read_labels, read_weights
from gbtrees.estimators.arguments import Given
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.intervals import Sets
from gbtrees.estimators.lazy import lazy_on_dask
from gbtrees.estimators.parameters import DESCRIPTION, estimator
from gbtrees.estimators.state import Fitted
from gbtrees.estimators.targets import (
    Columns,
    Labels,
    Target,
    check_classes,
    check_labels_repeat,
    names_of,
)
from gbtrees.losses.base import Loss
from gbtrees.losses.classification import LogLoss, MultilabelLogLoss
from gbtrees.losses.custom import CUSTOM, Custom
from gbtrees.losses.outputs import outputs, squeezed
from gbtrees.ops.buckets import Array


@estimator
class GBTreesClassifier(Sets, ClassifierMixin, GBTrees):
    __doc__ = f"""Gradient-boosted trees for two or more classes, with labels of any type.

    A `y` with several columns of 0 and 1 is multilabel. Each leaf holds a logit for every label, or
    for every class where there are more than two.

    Parameters
    ----------
    loss : "log_loss" or callable, default="log_loss"
        A function takes ``(positions in classes_, logits)`` and returns gradients and Hessians.
    class_weight : dict, "balanced" or None, default=None
        A factor on the weight of each class's rows, held-out ones too. Further training keeps
        the factors that "balanced" first gave.{DESCRIPTION}"""

    _KIND: ClassVar[str] = "GBTreesClassifier"
    _LOSSES: ClassVar[dict[str, tuple[str, ...]]] = dict.fromkeys(
        ("log_loss", CUSTOM), ("sigmoid", "softmax")
    )

    loss: str | Callable[[Array, Array], Any] = "log_loss"
    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None

    @property
    def classes_(self) -> Array:
        """The labels, sorted. For a multilabel target, the positions of its columns."""
        return _classes(self._fitted).copy()

    @lazy_on_dask
    def predict(self, X: Any, *, offset: Any = None) -> Array:
        """The most probable label of each row of `X`, which may be a dict or a list of dicts."""
        fitted = self._fitted
        return _labels(self._raw(X, fitted, offset), fitted)

    @lazy_on_dask
    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """The probability of each of `classes_`, with shape (n_rows, n_classes)."""
        fitted = self._fitted
        return outputs(self._raw(X, fitted, offset), fitted.output)

    @lazy_on_dask
    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """The logits: of shape (n_rows,) for two classes, else (n_rows, n_classes)."""
        return squeezed(self._raw(X, self._fitted, offset))

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """`predict` after each round."""
        fitted = self._fitted
        return (_labels(raw, fitted) for raw in self._staged_raw(X, fitted, offset))

    def staged_predict_proba(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """`predict_proba` after each round."""
        fitted = self._fitted
        return (outputs(raw, fitted.output) for raw in self._staged_raw(X, fitted, offset))

    def staged_decision_function(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """`decision_function` after each round."""
        return map(squeezed, self._staged_raw(X, self._fitted, offset))

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The share of the rows whose label, or whole set of labels, is predicted."""
        self._check_scored(Given(X, y, sample_weight, offset=offset))
        predictions, y, sample_weight = computed(self.predict(X, offset=offset), y, sample_weight)
        fitted, n_rows = self._fitted, len(predictions)
        if predictions.ndim > 1:
            y = read_columns(y, n_rows, "y", fitted.target_names)
            y = np.where(np.isnan(y), predictions, y) if y.shape == predictions.shape else y
        else:  # as codes, since scikit-learn reads fewer containers and kinds of label
            y = read_labels(y, _classes(fitted), n_rows, "y", allows_others=True)
            predictions = _classes(fitted).searchsorted(predictions)
        return accuracy_score(y, predictions, sample_weight=read_weights(sample_weight, n_rows))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _read_target(
        self, y: Any, n_rows: int, weights: Array | None, previous: Fitted | None, classes: Any
    ) -> tuple[Target, Array]:
        self._loss_name()
        if has_columns(y) if previous is None else previous.is_multilabel:
            return self._read_multilabel(y, n_rows, names_of(y, previous))
        if classes is not None:
            classes = learn_labels(classes, len(classes))[0]
        if previous is not None:
            if classes is not None and not np.array_equal(classes, _classes(previous)):
                raise ValueError(
                    f"classes={classes.tolist()} is not the same as on the first call, "
                    f"{_classes(previous).tolist()}."
                )
            classes = _classes(previous)
        if classes is None:
            classes, codes = learn_labels(y, n_rows)
            check_labels_repeat(classes, n_rows)
        else:
            codes = read_labels(y, classes, n_rows, "y")
        check_classes(classes)
        rows = Slices.of(codes), None if weights is None else Slices.of(weights)
        target = Labels(self._own_or(LogLoss(len(classes))), classes=classes)
        kept = previous and previous.settings.get("class_weight")
        return target.with_class_weights(self.class_weight, *rows, kept), codes

    def _read_multilabel(self, y: Any, n_rows: int, names: Sequence[str]) -> tuple[Target, Array]:
        if self.class_weight is not None:
            raise ValueError("class_weight does not apply to a multilabel y. Use sample_weight.")
        flags, loss = read_columns(y, n_rows, "y", names), MultilabelLogLoss()
        loss.check(flags, "y")
        classes = np.arange(loss.n_logits(flags))
        return Columns(self._own_or(loss), classes=classes, names=names), flags

    def _own_or(self, loss: Loss) -> Loss:
        return Custom(self.loss, loss) if callable(self.loss) else loss


def _classes(fitted: Fitted) -> Array:
    assert fitted.classes is not None
    return fitted.classes


def _labels(raw: Array, fitted: Fitted) -> Array:
    if fitted.output == "softmax":
        return _classes(fitted)[raw.argmax(axis=1)]
    is_likely = (raw > 0).astype(np.int64)
    return is_likely if raw.shape[1] > 1 else _classes(fitted)[is_likely[:, 0]]
