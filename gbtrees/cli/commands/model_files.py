"""``gbtrees import``, ``export`` and ``info``, the commands that read a model file and no data."""

import json
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gbtrees.cli.options import UsageError
from gbtrees.cli.output import (
    STANDARD_STREAM,
    check_output,
    counted,
    listed,
    naming_output,
    write_bytes,
    write_text,
)
from gbtrees.cli.tasks import task_of
from gbtrees.estimators.base import model_of
from gbtrees.estimators.importing import import_model
from gbtrees.estimators.loading import load_estimator
from gbtrees.explain.summary import forecast_sentence

_FORMAT_OPTIONS = {"sql": ("dialect", "table", "keep", "rename"), "c": ("name",), "onnx": ()}


def import_file(options: Namespace) -> None:
    check_output(options.model, [options.source])
    model = import_model(options.source)
    with naming_output(options.model):
        model.save(options.model)


def export(options: Namespace) -> None:
    format_ = _format_of(options)
    check_output(options.output, [options.model])
    model = load_estimator(options.model)
    has_offset = options.offset is not None
    if format_ == "onnx":
        write_bytes(options.output, model.to_onnx(offset=has_offset).SerializeToString())
    elif format_ == "c":
        write_text(options.output, model.to_c(name=options.name or "gbtrees", offset=has_offset))
    else:
        query = model.to_sql(
            options.table,
            dialect=options.dialect,
            keep=options.keep or (),
            rename=dict(options.rename or ()),
            offset=options.offset,
        )
        write_text(options.output, f"{query}\n")


def _format_of(options: Namespace) -> str:
    """Return the format to export to, after checking that the other options suit it."""
    format_ = options.format or Path(options.output).suffix.lower().removeprefix(".")
    if format_ not in _FORMAT_OPTIONS:
        raise UsageError("Give --format, or an --output that ends in .sql, .c or .onnx.")
    for owner, names in _FORMAT_OPTIONS.items():
        if owner != format_ and (given := [name for name in names if getattr(options, name)]):
            raise UsageError(f"--{given[0]} is for {owner}, not for {format_}.")
    if format_ == "sql" and not (options.dialect and options.table):
        raise UsageError("SQL needs --dialect and --table.")
    if format_ == "onnx" and options.output == STANDARD_STREAM:
        raise UsageError("ONNX is not text, so give --output.")
    return str(format_)


def info(options: Namespace) -> None:
    facts = _gather_facts(load_estimator(options.model))
    text = json.dumps(facts, indent=2, default=str) if options.json else "\n".join(_lines(facts))
    write_text(STANDARD_STREAM, f"{text}\n")


def _gather_facts(model: Any) -> dict[str, Any]:
    learned = model_of(model)
    task = learned.task
    facts = {"task": task_of(type(model).__name__).name, "loss": task.loss, **task.settings}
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
