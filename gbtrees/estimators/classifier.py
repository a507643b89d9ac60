"""Gradient-boosted trees for classes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags

from gbtrees.backends.dask.partitions import computed
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.data.inputs.targets import read_labels, read_weights
from gbtrees.estimators.base import GBTrees
from gbtrees.estimators.lazy_input import lazy_on_dask, on_lazy_input
from gbtrees.estimators.parameters import DESCRIPTION, ClassifierArguments, estimator
from gbtrees.ops.arrays import Array
from gbtrees.ops.runtime.modules import public
from gbtrees.tasks.metrics import accuracy
from gbtrees.tasks.outputs import squeezed


@public
@estimator
class GBTreesClassifier(ClassifierMixin, GBTrees, ClassifierArguments):
    __doc__ = f"""Gradient-boosted trees for two or more classes, with labels of any type.

    A `y` with several columns of 0 and 1 is multilabel. Each leaf holds a logit for every label, or
    for every class where there are more than two.

    Parameters
    ----------
    loss : "log_loss", "ordinal" or callable, default="log_loss"
        "ordinal" is for classes with an order, which `y` gives as numbers or an ordered category.
        With ``scoring="kappa"``, `predict` then aims at quadratic weighted kappa.
        A function takes ``(positions in classes_, logits)`` and returns gradients and Hessians.
    class_weight : dict, list, "balanced" or None, default=None
        A factor on the weight of each class's rows, held-out ones too. A list follows `classes_`.
        Further training keeps the factors that "balanced" first gave.{DESCRIPTION}"""

    @property
    def classes_(self) -> Array:
        """The labels, sorted. For a multilabel target, the positions of its columns."""
        return np.array(self._model.task.classes)

    @on_lazy_input
    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X, offset : as for `predict`

        Returns
        -------
        An array of shape (n_rows, n_classes), in the order of `classes_`.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = gbtrees.GBTreesClassifier(n_estimators=30).fit(X, y)
        >>> model.predict_proba(X[:1]).round()
        array([[1., 0., 0.]])
        """
        return self._model.predict_proba(X, self._prediction_settings(), offset)

    @on_lazy_input
    def decision_function(self, X: Any, *, offset: Any = None) -> Array:
        """Predict the logits, from which the probabilities come.

        Parameters
        ----------
        X, offset : as for `predict`

        Returns
        -------
        An array of shape (n_rows,) for two classes, and otherwise (n_rows, n_classes).
        """
        return self._model.decision_function(X, self._prediction_settings(), offset)

    def staged_predict_proba(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Do `predict_proba` after each round of boosting.

        Parameters
        ----------
        X, offset : as for `predict`

        Returns
        -------
        An iterator over the results of `predict_proba`, with one more round of trees in each.
        """
        model = self._model
        staged = model.staged_raw(X, self._prediction_settings(), offset)
        return map(model.task.output.inverse_link, staged)

    def staged_decision_function(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Do `decision_function` after each round of boosting.

        Parameters
        ----------
        X, offset : as for `predict`

        Returns
        -------
        An iterator over the results of `decision_function`, with one more round of trees in each.
        """
        return map(squeezed, self._model.staged_raw(X, self._prediction_settings(), offset))

    @lazy_on_dask
    def predict_set(
        self,
        X: Any,
        coverage: float = 0.9,
        *,
        allow_empty: bool = True,
        by_class: bool = False,
        offset: Any = None,
    ) -> Array:
        """Predict which classes each row may have.

        The sets hold the true class, or all the true labels, of about `coverage` of the rows that
        are like those held out in `fit`, or like the latest of a stream.

        Parameters
        ----------
        X, offset : as for `predict`
        coverage : float, default=0.9
            The share of the rows for which the answer should hold the truth.
        allow_empty : bool, default=True
            If False, every set holds at least the most probable class.
        by_class : bool, default=False
            Whether to reach `coverage` within each class, which matters for a rare one.

        Returns
        -------
        Booleans of shape (n_rows, n_classes), in the order of `classes_`.

        Examples
        --------
        >>> import gbtrees
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = gbtrees.GBTreesClassifier(n_estimators=30).fit(X, y)
        >>> model.predict_set(X[:1], allow_empty=False)
        array([[ True, False, False]])
        """
        return self._model.predict_set(
            X,
            self._prediction_settings(),
            coverage,
            offset,
            allow_empty=allow_empty,
            by_class=by_class,
        )

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Return the share of the rows whose label, or whole set of labels, is predicted.

        Parameters
        ----------
        X, y, sample_weight, offset : as for `fit`
        """
        given = self._scored_rows(RowArguments(X, y, sample_weight, offset=offset))
        labels = self.predict(given.X, offset=given.offset)
        labels, y, sample_weight = computed(labels, given.y, given.sample_weight)
        task = self._model.task
        if task.is_multilabel:
            y = task.observe(y, len(labels))
            task.make_loss().check(np.nan_to_num(y), "y")
        else:
            y = read_labels(y, self.classes_, len(labels), "y", allows_others=True)
            labels = self.classes_.searchsorted(labels)
        return accuracy(y, labels, read_weights(sample_weight, len(labels)))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
