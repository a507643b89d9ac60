"""The report's opening: the model beside a baseline, in words and in scores."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gbtrees.data.display import number_text
from gbtrees.explain import markup
from gbtrees.ops.arrays import Array
from gbtrees.tasks.losses.regression import SquaredError
from gbtrees.tasks.metrics import Comparison, Metric, main_key, metrics_for

_N_RESAMPLES = 200
_ENDS = (0.025, 0.975)


class Baseline(NamedTuple):
    """Predictions that use no column, and what to call them."""

    name: str
    rows: Comparison


def baseline_of(rows: Comparison, offsets: Array | None) -> Baseline:
    """Return the constant that does best on these very rows. It keeps their `offsets`."""
    task = rows.task
    if rows.loss.problem == "ranking" or not task.output.estimates_y:
        scores = np.random.default_rng(0).random(rows.predictions.shape)
        is_tied = rows.loss.problem != "ranking"  # NDCG would break a tie by the order of the rows
        return Baseline("a random order", rows._replace(predictions=scores * (not is_tied)))
    if task.classes is not None:
        shares = rows.weights @ np.nan_to_num(rows.y) / (rows.weights @ ~np.isnan(rows.y))
        return Baseline("a constant", rows._replace(predictions=np.tile(shares, (len(rows.y), 1))))
    loss = SquaredError() if rows.loss.has_own_units else rows.loss
    y = rows.y if task.n_targets > 1 else rows.y[:, 0]
    if offsets is not None and loss.is_of_errors:
        link = loss.fit_link(y - (offsets if y.ndim > 1 else offsets[:, 0]), rows.weights)
    else:
        link = loss.fit_link(y, rows.weights, offsets)
    raw = link.raw(link.start(len(y)), offsets)
    constant = rows._replace(predictions=task.respond(raw))
    if rows.log_likelihoods is not None:
        constant = constant.with_distribution(task.output.distribution(raw))
    return Baseline("a constant" if offsets is None else "a constant with the offset", constant)


def scores(rows: Comparison, offsets: Array | None) -> str:
    """Each comes with the middle 95% of its values when the rows, or groups, are drawn anew."""
    metrics = metrics_for(rows)
    main = main_key(rows)
    baseline = None
    with np.errstate(all="ignore"):
        with suppress(ValueError):  # a loss may have no best constant, as for claims that are all 0
            baseline = baseline_of(rows, offsets)
        draws = {key: _resample(metric, rows) for key, metric in metrics.items()}
        if baseline is None:
            return _table(rows, metrics, draws, baseline)
        verdict = _verdict(metrics[main], draws, main, baseline)
        return verdict + _table(rows, metrics, draws, baseline)


def _resample(metric: Metric, rows: Comparison, n_resamples: int = _N_RESAMPLES) -> Array:
    """Return the score on the rows as they are, and then on each draw. All get the same draws."""
    units = np.arange(len(rows.y))
    if rows.groups is not None:
        units = np.unique(rows.groups, return_inverse=True)[1]
    n_units = units.max() + 1
    values = np.full(1 + n_resamples, np.nan)
    weights = rows.weights
    random = np.random.default_rng(0)
    score = metric.prepare(rows)
    for draw in range(len(values)):
        with suppress(ValueError):  # a draw may lack every event
            values[draw] = score(weights)
        copies = np.bincount(random.integers(n_units, size=n_units), minlength=n_units)
        weights = rows.weights * copies[units]
    return values


def _verdict(metric: Metric, draws: dict[str, Array], main: str, baseline: Baseline) -> str:
    own = draws[main]
    others = _resample(metric, baseline.rows)
    gains = own - others if metric.is_gain else others - own
    if np.isnan(gains[0]):
        return ""
    low, high = np.nanquantile(gains.clip(-1e300, 1e300), _ENDS)
    figures = (
        f"Its {metric.title} is {number_text(own[0], 4)}, against {number_text(others[0], 4)}."
    )
    if low > 0:
        return markup.verdict(f"The model beats {baseline.name} on these rows.", figures, True)
    if gains[0] < 0:
        claim = f"The model is worse than {baseline.name} on these rows."
    else:
        claim = f"The model is not clearly better than {baseline.name} on these rows."
    if high >= 0:
        figures += " Chance could explain the difference."
    if "roc_auc" in draws and np.nanquantile(draws["roc_auc"], _ENDS[0]) > 0.5:
        figures += " It orders the rows better than chance, so check the calibration."
    return markup.verdict(claim, figures, is_good=False)


def _table(
    rows: Comparison, metrics: dict[str, Metric], draws: dict[str, Array], baseline: Baseline | None
) -> str:
    lines = []
    for key, values in draws.items():
        if np.isfinite(values[0]):
            ends = [number_text(end, 4) for end in np.nanquantile(values, _ENDS)]
            other = np.nan if baseline is None else _resample(metrics[key], baseline.rows, 0)[0]
            if metrics[key].is_gain:
                other = round(other, 9) + 0.0  # R² of the mean is 0 but for rounding
            other_text = number_text(other, 4) if np.isfinite(other) else ""
            texts = [number_text(values[0], 4), " to ".join(ends), other_text]
            lines.append((metrics[key].title, *texts))
    note = (
        f"On {len(rows.y):,} rows. They flatter the model if it was trained on those rows. The "
        f"interval is from {_N_RESAMPLES} resamples of the "
        f"{'rows' if rows.groups is None else 'groups'}."
    )
    if baseline is not None:
        note += f" The baseline is {baseline.name}"
        note += ", the best one for these rows." if rows.task.output.estimates_y else "."
    header = ["Score", "Value", "95% interval", "Baseline"]
    return markup.section("Scores", note, markup.table(header, lines))
