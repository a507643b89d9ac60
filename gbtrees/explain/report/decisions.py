"""The report's part on acting on a classifier: which rows to flag, and what that costs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gbtrees.data.accepts import POSITIVE, check
from gbtrees.data.display import number_text
from gbtrees.explain import markup
from gbtrees.explain.ticks import number_ticks
from gbtrees.ops.arrays import Array
from gbtrees.tasks.metrics import Comparison, class_codes
from gbtrees.tasks.task import Task

_FLAGGED_SHARES = np.array([0.01, 0.02, 0.05, 0.1, 0.2, 0.5])
_N_POINTS = 100
_MOST_CLASSES = 30


class Costs(NamedTuple):
    """Of flagging a row that does not have the class, and of missing one that has it."""

    false_positive: float = 1.0
    false_negative: float = 1.0

    @classmethod
    def read(cls, given: Any) -> Self:
        if not (isinstance(given, Mapping) and set(given) == set(cls._fields)):
            raise ValueError(
                'costs must be a dict such as {"false_positive": 1, "false_negative": 10}; found '
                f"{given!r}."
            )
        return cls(*(check(f"costs[{name!r}]", given[name], POSITIVE) for name in cls._fields))

    @property
    def threshold(self) -> float:
        """The probability above which flagging a row is expected to cost less than passing it."""
        return self.false_positive / (self.false_positive + self.false_negative)


class _Curve(NamedTuple):
    """The weight of the rows that are flagged, as the threshold falls past each probability."""

    thresholds: Array  # descending from infinity: the least probability that is flagged
    hits: Array  # of the rows that have the class
    false_alarms: Array

    @classmethod
    def of(cls, is_positive: Array, probabilities: Array, weights: Array) -> Self:
        negated, places = np.unique(-probabilities, return_inverse=True)
        hits = np.cumsum(np.bincount(places, weights * is_positive))
        false_alarms = np.cumsum(np.bincount(places, weights * (1 - is_positive)))
        return cls(np.append(np.inf, -negated), np.append(0, hits), np.append(0, false_alarms))

    @property
    def recalls(self) -> Array:
        return self.hits / self.hits[-1]

    @property
    def flagged_shares(self) -> Array:
        return (self.hits + self.false_alarms) / (self.hits[-1] + self.false_alarms[-1])

    @property
    def base_rate(self) -> float:
        return float(self.hits[-1] / (self.hits[-1] + self.false_alarms[-1]))

    @property
    def precisions(self) -> Array:
        precisions = self.hits[1:] / (self.hits + self.false_alarms)[1:]
        return np.append(precisions[0], precisions)

    def place_of(self, threshold: Any) -> Any:
        """Return the point at which the rows above `threshold` are flagged."""
        return np.searchsorted(-self.thresholds, -threshold) - 1

    def mean_costs(self, costs: Costs) -> Array:
        totals = self.false_alarms * costs.false_positive
        totals += (self.hits[-1] - self.hits) * costs.false_negative
        return totals / (self.hits[-1] + self.false_alarms[-1])


def check_decision(task: Task, has_y: bool, costs: Any, positive: Any) -> None:
    """Refuse `costs` or `positive` where they would be ignored."""
    if costs is None and positive is None:
        return
    if task.classes is None or not has_y:
        raise ValueError("costs and positive are for a classifier's report, with y.")
    if (positive is None and task.n_logits > 1) or positive not in (None, *task.labels):
        raise ValueError(f"positive must name the class to flag: {task.labels}, not {positive!r}.")


def decisions(rows: Comparison, costs: Costs | None, positive: Any) -> str:
    """`positive` is the class to flag. Of two, it is by default the rarer among these rows."""
    task = rows.task
    y = rows.y
    probabilities = rows.predictions
    if task.n_logits == 1:
        y = np.hstack([1 - y, y])
        probabilities = np.hstack([1 - probabilities, probabilities])
        if positive is None:
            totals = rows.weights @ y
            positive = task.labels[int(totals[1] <= totals[0])]
    by_class = _by_class(rows) if task.n_logits > 1 else ""
    if positive is None:
        return by_class
    k = task.labels.index(positive)
    is_known = ~np.isnan(y[:, k])
    name = f"class {positive}"
    if len(np.unique(y[is_known, k])) < 2:
        return by_class + markup.section("Decisions", f"All or none of the rows are of {name}.")
    curve = _Curve.of(y[is_known, k], probabilities[is_known, k], rows.weights[is_known])
    return by_class + _ranking(curve, name) + _at_threshold(curve, name, costs)


def _by_class(rows: Comparison) -> str:
    if rows.task.is_multilabel:
        is_predicted = (rows.predictions > 0.5) & ~np.isnan(rows.y)
    else:
        is_predicted = class_codes(rows)[1][:, None] == np.arange(rows.y.shape[1])
    y = np.nan_to_num(rows.y)
    actual, predicted, hits = (rows.weights @ x for x in (y, is_predicted, y * is_predicted))
    ranks = rows.task.ranks
    order = np.argsort(actual if ranks is None else ranks, kind="stable")[:_MOST_CLASSES]
    lines = [
        (
            str(rows.task.labels[k]),
            _count(actual[k]),
            _percent(hits[k] / predicted[k]) if predicted[k] else "never predicted",
            _percent(hits[k] / actual[k]) if actual[k] else "",
        )
        for k in order.tolist()
    ]
    note = "Precision is the share of a class's predictions that are right, and recall the share "
    note += "of its rows that are found."
    table = markup.table(["Class", "Rows", "Precision", "Recall"], lines)
    return markup.section("Classes", note, table)


def _ranking(curve: _Curve, name: str) -> str:
    rate = curve.base_rate
    average_precision = float(np.diff(curve.recalls) @ curve.precisions[1:])
    separation = (curve.recalls - curve.false_alarms / curve.false_alarms[-1]).max()
    figures = [
        ("average precision", number_text(average_precision, 4), number_text(rate, 4)),
        ("KS (Kolmogorov-Smirnov)", number_text(separation, 4), "0"),
    ]
    # Rows that tie are flagged in part.
    recalls = np.interp(_FLAGGED_SHARES, curve.flagged_shares, curve.recalls)
    lifts = recalls / _FLAGGED_SHARES
    lines = [
        (f"{share:.0%}", _percent(lift * rate), _percent(recall), f"{lift:.2f}")
        for share, recall, lift in zip(_FLAGGED_SHARES, recalls, lifts, strict=True)
    ]
    grid = np.linspace(0, 1, _N_POINTS + 1)
    precisions = curve.precisions[curve.recalls.searchsorted(grid)]
    found = np.interp(grid, curve.flagged_shares, curve.recalls)
    charts = [
        ("Precision by recall", _share_chart(grid, precisions, (rate, rate), "recall")),
        ("Recall by share flagged", _share_chart(grid, found, (0, 1), "rows flagged")),
    ]
    note = (
        f"{_percent(rate)} of the rows are of {name}. The likeliest are flagged first. Lift is the "
        "precision over that share, and the dashed lines are those of a random order."
    )
    body = markup.side_by_side(
        markup.table(["Top rows", "Precision", "Recall", "Lift"], lines),
        markup.table(["Score", "Value", "Baseline"], figures),
    )
    return markup.section(f"Finding {name}", note, body + markup.figures(charts))


def _share_chart(xs: Array, ys: Array, by_chance: tuple[float, float], x_name: str) -> str:
    whole = np.array([0.0, 1.0])
    highest = max(ys.max(), *by_chance)
    x_ticks, y_ticks = (
        [(place / 100, text) for place, text in number_ticks(0, 100 * end, "%")]
        for end in (1, highest)
    )
    chart = markup.Chart(whole, highest * whole, x_ticks, y_ticks, x_name)
    chart.add_dashes(whole, np.array(by_chance))
    chart.add_line(xs, ys)
    return chart.svg(f"Curve by {x_name}")


def _at_threshold(curve: _Curve, name: str, given: Costs | None) -> str:
    costs = given or Costs()
    chosen = curve.place_of(costs.threshold)
    hits = curve.hits[chosen]
    false_alarms = curve.false_alarms[chosen]
    matrix = [
        (f"Of {name}", _count(hits), _count(curve.hits[-1] - hits)),
        ("Others", _count(false_alarms), _count(curve.false_alarms[-1] - false_alarms)),
    ]
    mean_costs = curve.mean_costs(costs)
    places = {
        f"Flag above {number_text(costs.threshold)}": chosen,
        "Flag none": 0,
        "Flag all": -1,
    }
    if (best := int(mean_costs.argmin())) not in (0, chosen):
        places[f"From {number_text(curve.thresholds[best])}, the best in hindsight"] = best
    rules = [
        (
            rule,
            _percent(curve.flagged_shares[place]),
            _percent(curve.precisions[place]) if place else "",
            _percent(curve.recalls[place]),
            number_text(mean_costs[place], 4),
        )
        for rule, place in places.items()
    ]
    note = "No costs were given, so both mistakes cost 1."
    if given is not None:
        note = (
            f"A false positive costs {number_text(costs.false_positive, 6)}, and a false negative "
            f"{number_text(costs.false_negative, 6)}."
        )
    note += f" Flagging then pays above a probability of {number_text(costs.threshold)}."
    if mean_costs[chosen] > (simplest := min(mean_costs[0], mean_costs[-1])):
        rule = "none" if simplest == mean_costs[0] else "all"
        note += f" On these rows that costs more than flagging {rule}."
    grid = np.linspace(0, min(max(3 * costs.threshold, curve.thresholds[1]), 1), _N_POINTS + 1)
    by_threshold = mean_costs[curve.place_of(grid)]
    chart = markup.Chart(grid, np.append(by_threshold, 0), x_name="threshold")
    chart.add_dashes(np.full(2, costs.threshold), np.array([0, by_threshold.max()]))
    chart.add_line(grid, by_threshold)
    body = markup.side_by_side(
        markup.table(["Confusion matrix", "Flagged", "Passed"], matrix),
        markup.table(["Rule", "Flagged", "Precision", "Recall", "Cost per row"], rules),
    )
    figure = markup.figures([("Cost per row", chart.svg("Cost by threshold"))])
    return markup.section("Decisions", note, body + figure)


def _count(weight: float) -> str:
    return f"{weight:,.0f}" if weight % 1 == 0 else number_text(weight, 4)


def _percent(share: float) -> str:
    return f"{share:.1%}" if share == 0 or share >= 0.01 else f"{number_text(100 * share, 2)}%"
