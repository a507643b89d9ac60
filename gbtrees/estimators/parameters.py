"""The estimators' constructors, and the one description of what they share.

Nothing here imports scikit-learn, so the command trains without it.
"""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import make_dataclass
from typing import Any, ClassVar, Literal, TypeVar, cast, dataclass_transform

import numpy as np

from gbtrees.data.inputs.arguments import Reader
from gbtrees.interop.parameter_names import translation
from gbtrees.ops.arrays import Array
from gbtrees.tasks.targets import Classification, Problem, Ranking, Regression, Survival
from gbtrees.training.config import Config

Auto = Literal["auto"]

Class = TypeVar("Class", bound=type)
Method = TypeVar("Method", bound=Callable[..., Any])


def advice_for(name: str, known: Collection[str]) -> str:
    """Return what to tell a user who gave `name`, which is not among those `known`."""
    nearest = difflib.get_close_matches(name, known, 1)
    guess = f" Did you mean {nearest[0]}?" if nearest else ""
    return translation(name) or f"Invalid parameter {name!r}.{guess}"


def correcting_keywords(method: Method) -> Method:
    """Make `method` answer an unknown keyword with the name that was meant."""
    known = inspect.signature(method).parameters

    @functools.wraps(method)
    def checked(self: Any, *args: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name not in known:
                fault = advice_for(name, known)
                if name in inspect.signature(type(self).__init__).parameters:
                    fault = f"{name!r} is a parameter of the model. Give it to the constructor."
                raise TypeError(f"{type(self).__name__}.{method.__name__}: {fault}")
        return method(self, *args, **keywords)

    return cast(Method, checked)


@dataclass_transform(kw_only_default=True, eq_default=False)
def estimator(cls: Class) -> Class:
    """Make a constructor from the annotated attributes, those of the base classes first.

    The class does not itself become a dataclass. Dask and others identify and rebuild those by
    their fields alone, which would take two fitted models for one.
    """
    annotations: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if base is cls or "_DEFAULTS" in vars(base):
            annotations |= inspect.get_annotations(base)
    defaults = {name: getattr(cls, name) for name in annotations if not name.startswith("_")}
    fields = [(name, annotations[name], default) for name, default in defaults.items()]
    constructor = make_dataclass(cls.__name__, fields, kw_only=True).__init__  # type: ignore[misc]
    cls.__init__ = correcting_keywords(constructor)  # type: ignore[misc]
    cls._DEFAULTS = defaults  # type: ignore[attr-defined]
    return cls


DESCRIPTION = """
    preset : {"auto", "best", "plain"}, default="auto"
        What the parameters left at "auto" become; `params_` shows the outcome. "auto" is accurate
        and quick. "best" takes 10 to 20 times as long, to train and weigh several `variants`.
        "plain" is one model on all rows, with exactly `n_estimators` rounds and no sampling,
        derived features or hold-out. Its values are given below.
    time_limit : float or None, default=None
        Seconds for `fit`, which then returns the best model that it has. That depends on the
        clock, but `params_` gives the parameters that reproduce it.
    n_estimators : int, default="auto"
        The most rounds for each bag member. A round adds one tree. Plain: 100.
    learning_rate : float, default="auto"
        The weight of each tree. Plain: 0.1. The "auto" preset raises it for a small `n_estimators`.
    max_depth : int or None, default="auto"
        None is no limit. Plain: 6, or None when `max_leaf_nodes` is set.
    max_leaf_nodes : int or None, default="auto"
        At most 131,072. Plain: None.
    grow_policy : {"depthwise", "leafwise", "oblivious", "mixed"}, default="auto"
        Level by level; best leaf first; one split for a whole level; or depthwise and oblivious
        bag members in turn. Plain: "leafwise" when `max_leaf_nodes` is set, else "depthwise".
    min_samples_leaf : int, default="auto"
        The fewest training rows in a leaf, whatever their weights. Plain: 1.
    min_child_weight : float, default="auto"
        The least sum of weighted Hessians in a leaf, over all outputs. All presets: 0.
    min_split_gain : float, default="auto"
        What a split must gain, in the units of `trees_to_dataframe` and times the mean weight of a
        row. All presets: 0.
    l1_regularization, l2_regularization : float, default="auto"
        Penalties on leaf values, against sums of weighted gradients and Hessians. Plain: 0 and 1.
    leaf_update : {"adagrad", "newton"}, default="auto"
        "adagrad" (all presets) is Newton's step where that is small, and bounded where it is not.
    subsample : float, default="auto"
        The chance of each row to take part in a round. Plain: 1.
    max_features : float, default="auto"
        The share of the features that each node may split on. Plain: 1.
    colsample_bytree : float, default="auto"
        The share of the features that is drawn for each tree. `max_features` then draws among
        those. All presets: 1.
    monotonic_cst : dict by name or position, or list by column, default=None
        1 or -1 where the prediction must never fall, or never rise, with a column; else 0.
    interaction_cst : list of lists of columns, "pairwise" or "no_interactions", default=None
        The columns that may meet in one branch of a tree. Those in no list form one more.
    max_bins : int, default="auto"
        Buckets for a feature's values, from 2 to 255; missing values get one more. Plain: 255.
        Category statistics and arithmetic features get at most 63.
    categorical_features : names, positions or a boolean mask, default="auto"
        Columns to read as categories, besides those that hold words or have a category dtype. Their
        text is never parsed as numbers or dates.
    text_features : names, positions, a boolean mask or None, default="auto"
        Columns whose words to learn from, besides those that are found. None finds none.
    time_column : name, position or None, default="auto"
        The column of dates or numbers that orders the rows. Later rows than those of `fit` then get
        a forecast. "auto" looks for one, except under the plain preset. None treats the rows as
        unordered.
    group_column : name, position or None, default=None
        The column that gives each row's customer, patient or query, in place of `groups`, which a
        search does not pass on. It is not a feature, and `predict` does not need it. Positions in
        other parameters count the columns without it.
    derived_features : bool or "calendar", default="auto"
        Whether to add the calendar parts of dates, to read whole numbers as codes too, and to try
        features made from several columns. "calendar" leaves out the last. Plain: False.
    on_unseen : {"ignore", "warn", "raise"}, default="ignore"
        What to do about a category level that `fit` did not see, or saw in only one row.
    n_bags : int, default="auto"
        How many members to train and average, each holding out other rows. Plain: 1.
    variants : list of dicts or None, default="auto"
        Each is a bag with its own settings, and the bags are weighed on their held-out rows.
        docs/best.md lists the settings. None, as under all presets but "best", is one bag.
    early_stopping : bool, default="auto"
        Keep each member's trees up to its least loss on `X_val`, or else on its own hold-out.
        In a bag, the "auto" preset keeps up to a quarter more. Plain: False.
    validation_fraction : float, default="auto"
        The share of the rows, or of the groups, that a member holds out. Plain: 0.1.
    n_iter_no_change : int, default="auto"
        Rounds without a lower held-out loss before a member stops. Plain: 50.
    scoring : "loss", str, callable or None, default="loss"
        What stops a member: its loss, "kappa", any scikit-learn scorer, or with None the
        model's `score`.
    warm_start : bool, default=False
        Let `fit` add rounds to the fitted model, up to `n_estimators` in all.
    random_state : int, RandomState, Generator or None, default=0
        The same integer gives exactly the same model for any `n_jobs`, unless a `time_limit` is
        reached. None draws a seed.
    n_jobs : int or None, default=None
        Threads. None is every available core; a negative number counts back from that.
    backend : {"numba", "jax"}, default="numba"
        Where to train: on this machine's threads, or on every device that JAX sees.
    mixed_precision : bool, default=False
        With JAX, search splits on narrow gradients. Sums and leaf values stay wide.
    cluster : ClusterSpec or None, default=None
        Train on Dask workers. A model file does not store it.
    checkpoint_dir : path or None, default=None
        A folder in which `fit` records its progress, and from which it resumes. A model file does
        not store it.
    verbose : int or bool, default=0
        Show a progress bar, and then every choice that the fit made by itself.
"""


@estimator
class Arguments:
    """The parameters that every estimator has."""

    _DEFAULTS: ClassVar[dict[str, Any]]  # by parameter, without those that a user's subclass adds
    _PROBLEM: ClassVar[Problem]

    preset: Literal["auto", "best", "plain"] = "auto"
    time_limit: float | None = None
    n_estimators: int | Auto = "auto"
    learning_rate: float | Auto = "auto"
    max_depth: int | Auto | None = "auto"
    max_leaf_nodes: int | Auto | None = "auto"
    grow_policy: Literal["auto", "depthwise", "leafwise", "oblivious", "mixed"] = "auto"
    min_samples_leaf: int | Auto = "auto"
    min_child_weight: float | Auto = "auto"
    min_split_gain: float | Auto = "auto"
    l1_regularization: float | Auto = "auto"
    l2_regularization: float | Auto = "auto"
    leaf_update: Literal["auto", "adagrad", "newton"] = "auto"
    subsample: float | Auto = "auto"
    max_features: float | Auto = "auto"
    colsample_bytree: float | Auto = "auto"
    monotonic_cst: Any = None
    interaction_cst: Any = None
    max_bins: int | Auto = "auto"
    categorical_features: Any = "auto"
    text_features: Any = "auto"
    time_column: str | int | None = "auto"
    group_column: str | int | None = None
    derived_features: bool | Literal["auto", "calendar"] = "auto"
    on_unseen: Literal["ignore", "warn", "raise"] = "ignore"
    n_bags: int | Auto = "auto"
    variants: Any = "auto"
    early_stopping: bool | Auto = "auto"
    validation_fraction: float | Auto = "auto"
    n_iter_no_change: int | Auto = "auto"
    scoring: Any = "loss"
    warm_start: bool = False
    random_state: int | np.random.RandomState | np.random.Generator | None = 0
    n_jobs: int | None = None
    backend: Literal["numba", "jax"] = "numba"
    mixed_precision: bool = False
    cluster: Any = None
    checkpoint_dir: str | os.PathLike[str] | None = None
    verbose: int = 0
    loss: Any = None

    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._DEFAULTS}

    def _reader(self) -> Reader:
        return Reader(
            owner=type(self).__name__ if hasattr(self, "fit") else self._PROBLEM.estimator,
            on_unseen=self.on_unseen,
            needs_groups=isinstance(self._PROBLEM, Ranking),
            group_column=self.group_column,
        )


@estimator
class RegressorArguments(Arguments):
    """A regressor's parameters."""

    _PROBLEM: ClassVar[Problem] = Regression()

    loss: str | Callable[[Array, Array], Any] = "squared_error"
    quantile: float | Sequence[float] = 0.5
    huber_delta: float | Auto = "auto"
    tweedie_power: float = 1.5


@estimator
class ClassifierArguments(Arguments):
    """A classifier's parameters."""

    _PROBLEM: ClassVar[Problem] = Classification()

    loss: str | Callable[[Array, Array], Any] = "log_loss"
    class_weight: Mapping[Any, float] | list[float] | Literal["balanced"] | None = None


@estimator
class RankerArguments(Arguments):
    """A ranker's parameters."""

    _PROBLEM: ClassVar[Problem] = Ranking()

    loss: str = "lambdamart"
    ndcg_at: int | None = 10
    gain: Literal["auto", "exponential", "linear"] | Sequence[float] = "auto"


@estimator
class SurvivalArguments(Arguments):
    """A survival model's parameters."""

    _PROBLEM: ClassVar[Problem] = Survival()

    loss: str = "cox"


ARGUMENTS: dict[str, Any] = {
    cls._PROBLEM.name: cls
    for cls in (ClassifierArguments, RegressorArguments, RankerArguments, SurvivalArguments)
}


def config_of(arguments: Arguments) -> Config:
    """Return an estimator's parameters as they are now, checked."""
    return Config.of(arguments._PROBLEM, arguments._reader(), arguments._arguments())
