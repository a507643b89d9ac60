"""``gbtrees import`` and ``gbtrees info``, the commands that read a model file and no data."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from gbtrees.cli.output import (
    STANDARD_STREAM,
    check_output,
    counted,
    listed,
    naming_output,
    write_text,
)
from gbtrees.cli.tasks import task_of
from gbtrees.estimators.base import model_of
from gbtrees.estimators.importing import import_model
from gbtrees.estimators.loading import load_estimator
from gbtrees.explain.summary import forecast_sentence


def import_file(options: Namespace) -> None:
    check_output(options.model, [options.source])
    model = import_model(options.source)
    with naming_output(options.model):
        model.save(options.model)


def info(options: Namespace) -> None:
    facts = _gather_facts(load_estimator(options.model))
    text = json.dumps(facts, indent=2, default=str) if options.json else "\n".join(_lines(facts))
    write_text(STANDARD_STREAM, f"{text}\n")


def _gather_facts(model: Any) -> dict[str, Any]:
    learned = model_of(model)
    task = learned.task
    facts = {"task": task_of(model).name, "loss": task.loss, **task.settings}
    if task.classes is not None and not task.is_multilabel:
        facts["classes"] = task.classes.tolist()
    facts |= task.roles
    if model.forecast_:
        facts["time"] = forecast_sentence(learned)
    facts |= {"trees": model.n_trees_, "rounds": model.n_iter_, "parameters": model.params_}
    shares = model.feature_importances_.tolist()
    facts["features"] = [
        {
            "name": column.name,
            "kind": column.role,
            "levels": len(column.levels),
            "importance": share,
        }
        for column, share in zip(learned.schema.columns, shares, strict=True)
    ]
    return facts


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    for name, value in facts.items():
        if name not in ("parameters", "features"):
            yield f"{name:15}{listed(value) if isinstance(value, list) else value}"
    yield "\nParameters"
    for name, value in facts["parameters"].items():
        yield f"  {name:21}{f'{value:.4g}' if isinstance(value, float) else value}"
    yield "\nFeatures, by their share of the gain"
    width = max(len(feature["name"]) for feature in facts["features"])
    for feature in sorted(facts["features"], key=lambda feature: -feature["importance"]):
        name, kind, n_levels, share = feature.values()
        levels = f" of {counted(n_levels, 'level')}" if kind == "category" else ""
        yield f"  {name:{width}}  {share:6.1%}  {kind}{levels}"
