"""``gbtrees info``: what a model file holds."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from gbtrees.cli.files import STANDARD_STREAM, write_bytes
from gbtrees.cli.messages import counted, listed
from gbtrees.cli.tasks import task_of
from gbtrees.estimators.base import model_of
from gbtrees.estimators.loading import load_estimator
from gbtrees.explain.summary import forecast_sentence


def info(options: Namespace) -> None:
    facts = _facts(load_estimator(options.model))
    text = json.dumps(facts, indent=2, default=str) if options.json else "\n".join(_lines(facts))
    write_bytes(STANDARD_STREAM, f"{text}\n".encode())


def _facts(model: Any) -> dict[str, Any]:
    learned = model_of(model)
    fitted = learned.task
    classes = None if fitted.is_multilabel else fitted.classes
    columns = zip(learned.schema.columns, model.feature_importances_, strict=True)
    return {
        "task": task_of(model).name,
        "loss": fitted.loss,
        **fitted.settings,
        **({} if classes is None else {"classes": classes.tolist()}),
        **fitted.roles,
        **({"time": forecast_sentence(learned)} if model.forecast_ else {}),
        "trees": model.n_trees_,
        "rounds": model.n_iter_,
        "parameters": model.params_,
        "features": [
            {
                "name": c.name,
                "kind": c.role,
                "levels": len(c.levels),
                "importance": float(share),
            }
            for c, share in columns
        ],
    }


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
