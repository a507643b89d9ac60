"""The command's tasks: which one a file calls for, its target, its predictions and its scores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gbtrees.cli.output import brief, counted, listed, nearest
from gbtrees.cli.sheet import Roles, Sheet, read_quantity, require
from gbtrees.data.cells import level_text
from gbtrees.data.parsing.texts import is_text
from gbtrees.model.model import Model
from gbtrees.serving import Predictor, saved_model_of
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.metrics import compare, metrics_for
from gbtrees.tasks.targets import Classification, Problem, Ranking, Regression, Survival

Columns = list[tuple[str, Any]]

_MOST_CLASSES = 20  # whole numbers with more values than this are a quantity
_OR_CLASSES = ", or give --task classification"


class CommandTask(NamedTuple):
    """One value of ``--task``."""

    problem: Problem
    needs: tuple[str, ...] = ()  # roles besides the target; then it has one target only

    @property
    def name(self) -> str:
        return self.problem.name

    @property
    def losses(self) -> dict[str, type[Loss]]:
        return self.problem.losses

    def check_exposure(self, roles: Roles, loss: str) -> None:
        loss_class = self.losses.get(str(loss))
        if "exposure" in roles and not (loss_class and loss_class.output.takes_exposure):
            raise ValueError(
                f"--exposure needs a loss with a log link, such as poisson, not {loss}."
            )

    def check_roles(self, roles: Roles, loss: str) -> None:
        self.check_exposure(roles, loss)
        if "event" in roles and "event" not in self.needs:
            raise ValueError(f"--event is for survival, not for {self.name}.")
        for role in self.needs:
            if role not in roles or len(roles["target"]) > 1:
                raise ValueError(f"The task {self.name} needs one --target column and --{role}.")

    def read_target(self, sheet: Sheet, roles: Roles, classes: Any = None) -> np.ndarray:
        """Return `y`. Labels must be among `classes`, if those are known."""
        names = roles["target"]
        if len(names) > 1:
            read = _read_flags if self is CLASSIFICATION else read_quantity
            return np.column_stack([read(sheet, name, allows_gaps=True) for name in names])
        if self is CLASSIFICATION:
            return _read_labels(sheet, names[0], classes)
        y = read_quantity(sheet, names[0])
        if self is SURVIVAL:
            return np.rec.fromarrays([_read_flags(sheet, roles["event"][0]) > 0, y])
        return y

    def predictions(self, model: Predictor, X: Any, offset: Any = None) -> Columns:
        return _named(model.predict(X, offset=offset), _headers(model))

    def probabilities(self, model: Predictor, X: Any, offset: Any = None) -> Columns:
        if self is not CLASSIFICATION:
            raise ValueError(f"--probabilities is for classification, not for {self.name}.")
        task = _learned(model).task
        probabilities = model.predict_proba(X, offset=offset)
        if task.output.picks_one_class:
            return _named(probabilities, list(map(level_text, model.classes_)))
        return _named(probabilities[:, -task.n_logits :], _headers(model))

    def intervals(self, model: Predictor, X: Any, coverage: float, offset: Any = None) -> Columns:
        if self is not REGRESSION:
            raise ValueError(f"--interval is for regression, not for {self.name}.")
        bounds = model.predict_interval(X, coverage, offset=offset)
        names = _learned(model).task.target_names or ["prediction"]
        pairs = zip(_named(bounds[..., 0], names), _named(bounds[..., 1], names), strict=True)
        return [
            column
            for (name, lower), (_, upper) in pairs
            for column in ((f"{name}_lower", lower), (f"{name}_upper", upper))
        ]

    def distribution(
        self,
        model: Predictor,
        X: Any,
        quantiles: list[float],
        limits: list[float],
        offset: Any = None,
    ) -> Columns:
        """Return the `quantiles` of each row's target, and its chances to exceed the `limits`."""
        if self is not REGRESSION:
            raise ValueError(f"--quantile and --exceeds are for regression, not for {self.name}.")
        distribution = model.predict_distribution(X, offset=offset)
        answers = {f"quantile_{level:g}": distribution.ppf(level) for level in quantiles}
        answers |= {f"exceeds_{level_text(limit)}": distribution.sf(limit) for limit in limits}
        names = _learned(model).task.target_names or ["prediction"]
        return [
            (f"{name}_{suffix}", column)
            for suffix, values in answers.items()
            for name, column in _named(values, names)
        ]

    def reasons(self, model: Predictor, X: Any, top: int, offset: Any = None) -> Columns:
        """A row with fewer than `top` reasons has blanks."""
        task = _learned(model).task
        has_lists = task.has_output_axis and not task.output.picks_one_class
        none = {"contribution": [np.nan] * task.n_logits if has_lists else np.nan}
        rows = model.reasons(X, top, offset=offset)
        columns: Columns = []
        for place in range(min(top, _learned(model).schema.n_columns)):
            reasons = [row[place] if place < len(row) else none for row in rows]
            name = f"reason_{place + 1}"
            for field, heading in (("column", name), ("value", f"{name}_value")):
                cells = (reason.get(field) for reason in reasons)
                texts = [None if cell is None else level_text(cell) for cell in cells]
                columns.append((heading, pa.chunked_array([texts], pa.string())))
            contributions = np.array([reason["contribution"] for reason in reasons])
            columns += _named(contributions, [f"{name}_contribution"])
        return columns

    def survival(self, model: Predictor, X: Any, times: list[float], offset: Any = None) -> Columns:
        if self is not SURVIVAL:
            raise ValueError(f"--survival-at is for survival, not for {self.name}.")
        names = [f"survival_at_{level_text(time)}" for time in times]
        return _named(model.predict_survival(X, times, offset=offset), names)


CLASSIFICATION = CommandTask(Classification())
REGRESSION = CommandTask(Regression())
RANKING = CommandTask(Ranking(), needs=("groups",))
SURVIVAL = CommandTask(Survival(), needs=("event",))
TASKS = {task.name: task for task in (CLASSIFICATION, REGRESSION, RANKING, SURVIVAL)}


def task_of(estimator: str) -> CommandTask:
    """Return the task of the estimator that has this name."""
    return next(task for task in TASKS.values() if task.problem.estimator == estimator)


def _learned(model: Predictor) -> Model:
    return saved_model_of(model).model


def scores_of(
    model: Predictor,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    offset: Any = None,
) -> dict[str, float]:
    """Return what ``evaluate`` prints."""
    task = _learned(model).task
    n_targets = 1 if task.output.picks_one_class else task.n_targets
    if y.size != len(y) * n_targets:
        raise ValueError(f"The model has {counted(n_targets, 'target')}. Give --target for each.")
    _learned(model).require_offset(offset)
    predict = model.predict if task.classes is None else model.predict_proba
    cutoff = saved_model_of(model).arguments.get("ndcg_at")
    rows = compare(task, y, predict(X, offset=offset), sample_weight, groups, ndcg_at=cutoff)
    if task.output.parameter_names:
        rows = rows.with_distribution(model.predict_distribution(X, offset=offset))
    if task.classes is None and task.output.estimates_y:
        rows.loss.check(y, "y")
    return {key: metric.prepare(rows)(rows.weights) for key, metric in metrics_for(rows).items()}


def infer_task(
    sheet: Sheet, roles: Roles, parameters: Mapping[str, Any]
) -> tuple[CommandTask, str]:
    """Return the task that a training file calls for, and the reason to tell the user."""
    if "event" in roles:
        return SURVIVAL, "--event is given"
    if (loss := parameters.get("loss")) is not None:
        return _task_of_loss(loss, sheet, roles["target"][0]), f"the loss is {loss!r}"
    if "exposure" in roles:
        return REGRESSION, "--exposure is given"
    if len(roles["target"]) == 1:
        return _task_of_column(sheet, roles["target"][0])
    y = REGRESSION.read_target(sheet, roles)
    if np.isin(y[~np.isnan(y)], (0, 1)).all():
        return CLASSIFICATION, "the targets hold only 0 and 1"
    return REGRESSION, "the targets hold numbers"


def _task_of_loss(loss: Any, sheet: Sheet, target: str) -> CommandTask:
    tasks = [task for task in TASKS.values() if isinstance(loss, str) and loss in task.losses]
    if not tasks:
        known = [name for task in TASKS.values() for name in task.losses]
        raise ValueError(
            f"Unknown loss {brief(loss)}. The nearest valid one is {nearest(str(loss), known)!r}."
        )
    if len(tasks) == 1:
        return tasks[0]
    # Log loss is for classes and for shares.
    values = sheet.infer(target, _OR_CLASSES)
    has_shares = pa.types.is_floating(values.type) and (values.to_numpy() % 1 > 0).any()
    return REGRESSION if has_shares else CLASSIFICATION


def _task_of_column(sheet: Sheet, name: str) -> tuple[CommandTask, str]:
    values = sheet.complete(name, sheet.infer(name, _OR_CLASSES))
    if is_text(values) or pa.types.is_dictionary(values.type) or pa.types.is_boolean(values.type):
        n_labels = len(values.unique())
        if n_labels > max(_MOST_CLASSES, len(values) / 2):
            raise ValueError(
                f"The target {name!r} has {n_labels:,} different texts in {len(values):,} rows, "
                f"such as {brief(values[0].as_py())}. If they are classes, give --task "
                "classification; if quantities, write them as plain numbers."
            )
        return CLASSIFICATION, f"{name!r} holds labels"
    if pa.types.is_temporal(values.type) or pa.types.is_nested(values.type):
        raise ValueError(f"The target {name!r} holds {values.type}, not numbers or labels.")
    distinct = np.unique(values.cast(pa.float64(), safe=False).to_numpy())
    if not np.isfinite(distinct).all() or (distinct % 1).any():
        return REGRESSION, f"{name!r} holds numbers with fractions"
    reason = f"{name!r} holds {counted(len(distinct), 'distinct whole number')}"
    are_codes = len(distinct) <= 2 or _are_codes(distinct, len(values))
    return CLASSIFICATION if are_codes else REGRESSION, reason


def _are_codes(distinct: np.ndarray, n_rows: int) -> bool:
    """Class codes are few, they repeat, and they lie close together."""
    is_few = len(distinct) <= min(_MOST_CLASSES, n_rows / 3)
    return is_few and bool(np.ptp(distinct) < 2 * len(distinct))


def _read_labels(sheet: Sheet, name: str, classes: np.ndarray | None) -> np.ndarray:
    if classes is None:
        return sheet.complete(name, sheet.infer_labels(name)).to_numpy()
    known = list(map(level_text, classes))
    labels = sheet.complete(name, sheet.levels(name, known))
    texts = pa.array(map(level_text, labels.to_pylist()), pa.string())
    codes = pc.index_in(texts, pa.array(known))
    if codes.null_count:
        row = pc.index(codes.is_null(), True).as_py()
        raise ValueError(
            f"Column {name!r} has {brief(labels[row].as_py())} in {sheet.place(row)}, which is "
            f"not among the model's classes, {listed(classes.tolist())}."
        )
    return classes[codes.to_numpy()]


def _read_flags(sheet: Sheet, name: str, allows_gaps: bool = False) -> np.ndarray:
    flags = read_quantity(sheet, name, allows_gaps)
    require(sheet, name, flags, np.isin(flags, (0, 1)) | np.isnan(flags), "0 or 1")
    return flags


def _headers(model: Predictor) -> list[str]:
    """Return a name for each column of predictions, or one that stands for them all."""
    task = _learned(model).task
    if not task.output.estimates_y:
        return [task.output.predicted_name.replace(" ", "_")]
    names = task.target_names or ["prediction"]
    if task.output.sorts_logits:
        return [f"{names[0]}_q{quantile:g}" for quantile in task.quantiles]
    return names


def _named(values: np.ndarray, names: list[str]) -> Columns:
    columns = values.reshape(len(values), -1).T
    if len(names) != len(columns):
        names = [f"{names[0]}_{j}" for j in range(len(columns))]
    return list(zip(names, columns, strict=True))
