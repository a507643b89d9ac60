"""``gbtrees predict`` and ``evaluate``, which need neither scikit-learn nor SciPy."""

import json
from argparse import Namespace
from functools import partial

from gbtrees.cli.model_rows import open_rows, read_labelled, roles_of, say_notes
from gbtrees.cli.output import (
    STANDARD_STREAM,
    check_output,
    write_columns,
    write_text,
)
from gbtrees.cli.sheet import (
    Sheet,
    read_arguments,
    read_features,
)
from gbtrees.cli.tasks import Columns, scores_of, task_of
from gbtrees.data.disk.sources import with_progress
from gbtrees.model.model import SavedModel
from gbtrees.serving import Predictor, load_predictor, saved_model_of


def predict(options: Namespace) -> None:
    check_output(options.output, [options.model, options.data])
    model, saved = _open_predictor(options.model)
    task = task_of(saved.estimator)
    roles = roles_of(saved.model, options, inherited=[])
    task.check_exposure(roles, saved.model.task.loss)
    sheet = open_rows(options.data, saved.model, roles, options)
    method = task.probabilities if options.probabilities else task.predictions
    if options.survival_at:
        method = partial(task.survival, times=options.survival_at)

    def predict_batch(batch: Sheet) -> Columns:
        X = read_features(batch, saved.model.schema, roles)
        ids = [(batch.find(name), batch.as_written(name)) for name in options.id]
        with batch.naming_lines():
            arguments = read_arguments(batch, roles)
            predictions = method(model, X, **arguments)
            additions = []
            if options.interval is not None:
                additions += task.intervals(model, X, options.interval, **arguments)
            if options.quantile or options.exceeds:
                asked = {"quantiles": options.quantile, "limits": options.exceeds}
                additions += task.distribution(model, X, **asked, **arguments)
            if options.reasons is not None:
                additions += task.reasons(model, X, options.reasons, **arguments)
        if options.probabilities and len(predictions) == 1 and not batch.first_row:
            sheet.notes.append(f"The probabilities are those of {model.classes_.tolist()[1]!r}.")
        return ids + predictions + additions

    batches = with_progress(sheet.batches(), not options.quiet)
    write_columns(options.output, map(predict_batch, batches), sheet.notes)
    say_notes(sheet, options)


def evaluate(options: Namespace) -> None:
    model, saved = _open_predictor(options.model)
    sheet, X, y, arguments = read_labelled(
        saved.model, task_of(saved.estimator), options, inherited=[]
    )
    with sheet.naming_lines():
        scores = scores_of(model, X, y, **arguments)
    if options.json:
        lines = [json.dumps({"rows": len(sheet)} | scores, default=float)]
    else:
        shown = {"rows": str(len(sheet))} | {name: f"{score:.6g}" for name, score in scores.items()}
        lines = [f"{name:{max(map(len, shown))}}  {text}" for name, text in shown.items()]
    write_text(STANDARD_STREAM, "\n".join(lines) + "\n")
    say_notes(sheet, options)


def _open_predictor(path: str) -> tuple[Predictor, SavedModel]:
    """It has as many threads as the estimator had."""
    saved = saved_model_of(load_predictor(path))
    return Predictor(saved, saved.arguments.get("n_jobs")), saved
