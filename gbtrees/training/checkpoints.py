"""A fit's checkpoint: a model file of the trees so far, with its plan and its identity."""

import json
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gbtrees.backends.dask.spec import ClusterError
from gbtrees.data.schema import Schema
from gbtrees.data.stored import labels_to_dict
from gbtrees.model.file.container import VERSION
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO
from gbtrees.training.config import Config, Context, warn_user
from gbtrees.training.dataset import TrainingData
from gbtrees.training.listeners import Journal, Round
from gbtrees.training.start import Start

FILE_NAME = "checkpoint.gbt"

_LEAST_INTERVAL = 1.0  # seconds
_INTERVAL_PER_WRITE = 20  # so writing takes at most about 5% of a fit


@contextmanager
def checkpointing(
    data: TrainingData, config: Config, context: Context, start: Start
) -> Iterator[tuple[Context, Start]]:
    """Yield a context that writes the checkpoint as the fit goes, and a start from any old one."""
    if config.checkpoint_dir is None:
        yield context, start
        return
    if context.clock.is_limited:
        raise ValueError(
            "time_limit cannot go with checkpoint_dir: members that the clock has stopped would "
            "not resume. Leave one of them unset."
        )
    writer = _Writer(config, _identify(data, config, start))
    snapshot = _read(writer.path, writer.identity, data, start) if writer.path.exists() else None
    try:
        context = replace(context, listeners=[writer.listen, *context.listeners])
        yield context, start.resuming(snapshot, is_from_file=True)
    finally:
        writer.write()


def config_for_resuming(config: Config) -> Config:
    """Return the config, or another that reads the rows as its checkpoint did.

    Earlier versions had other rules for what a column is. Version 1 also took all text for
    categories, and all times in no order.
    """
    if config.checkpoint_dir is None:
        return config
    with suppress(OSError, ValueError):
        saved = Model.load(config.checkpoint_dir / FILE_NAME)
        if saved.version < VERSION:
            config = replace(config, stored_schema=saved.model.schema)
        if saved.version == 1:
            mask = [column.kind == "category" for column in saved.model.schema.columns]
            return replace(config, categorical_features=mask, time_column=None)
    return config


@contextmanager
def rescuing(config: Config, journal: Journal) -> Iterator[None]:
    """If the cluster fails for good, say where the trees so far are. Save them if need be."""
    try:
        yield
    except ClusterError as error:
        if (model := journal.snapshot()) is None:
            raise
        path = (config.checkpoint_dir or Path()) / FILE_NAME
        use = "the same fit resumes from them"
        if config.checkpoint_dir is None or not _holds(path, model):
            path = Path(tempfile.mkdtemp(prefix="gbtrees-")) / FILE_NAME
            model.save(path, config.problem.estimator, config.arguments)
            use = "gbtrees.load reads them"
        raise ClusterError(
            f"{str(error).rstrip('.')}. The {len(model.rounds)} trees so far are in "
            f"{str(path)!r}, and {use}."
        ) from error


class _Writer:
    """Writes the latest snapshot now and then. A full disk does not end the fit."""

    def __init__(self, config: Config, identity: dict[str, Any]) -> None:
        assert config.checkpoint_dir is not None
        self.path = config.checkpoint_dir / FILE_NAME
        self.identity = identity
        self._config = config
        self._latest: Round | None = None
        self._due = 0.0
        self._has_warned = False

    def listen(self, event: Round) -> None:
        self._latest = event
        started_at = time.monotonic()
        if event.stage == "round ends" and started_at >= self._due:
            self.write()
            now = time.monotonic()
            self._due = now + max(_LEAST_INTERVAL, _INTERVAL_PER_WRITE * (now - started_at))

    def write(self) -> None:
        if self._latest is None or (model := self._latest.snapshot()) is None:
            return
        config = self._config
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            model.save(self.path, config.problem.estimator, config.arguments, self.identity)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                warn_user(
                    f"The checkpoint {str(self.path)!r} cannot be written: "
                    f"{error.strerror or error}. The fit goes on, and will try again."
                )


def _identify(data: TrainingData, config: Config, start: Start) -> dict[str, Any]:
    """Return all that the user gave and the model depends on, under the names that an error gives.

    An absent name counts as None, so make that the usual value of a new one.
    """
    schema = data.rows.schema
    classes = None if data.task.classes is None else labels_to_dict(data.task.classes)
    description = json.dumps([schema.to_dict(is_compact=False), classes])
    finds_texts = isinstance(config.text_features, str)
    time_column = config.arguments["time_column"]
    identity = {
        "estimator": config.problem.estimator,
        "training data": [data.rows.checksum(), zlib.crc32(description.encode())],
        "validation data": None if data.validation is None else data.validation.checksum(),
        "loss": _name_of(config.arguments["loss"]),
        "scoring": _name_of(config.arguments["scoring"]),
        **data.task.settings,
        **asdict(config.parameters),
        "monotonic_cst": data.constraints.directions,
        "interaction_cst": data.constraints.groups,
        "random_state": start.seed if isinstance(config.random_state, int) else None,
        "ndcg_at": getattr(data.target.loss, "cutoff", None),
        "text_features": None if finds_texts else [column.awaits_text for column in schema.columns],
        "time_column": None if time_column == AUTO else str(time_column),
        "mixed_precision": bool(config.mixed_precision) or None,
        "warm start": start.previous and _digest(start.previous),
    }
    return json.loads(json.dumps(identity))


def _read(path: Path, identity: dict[str, Any], data: TrainingData, start: Start) -> Model | None:
    """Return the snapshot, or None if it is of the finished fit that a warm start continues."""
    name = f"The checkpoint {str(path)!r}"
    saved = Model.load(path, name)
    model = saved.model
    stored = saved.checkpoint or {}
    differing = ", ".join(key for key in identity | stored if stored.get(key) != identity.get(key))
    if differing or not model.record.progress:
        if stored and start.previous is not None and _digest(start.previous) == _digest(model):
            return None
        fault = f"is from a fit with other data or parameters: {differing}"
        raise ValueError(
            f"{name} {fault if stored else 'is a model'}. Delete it, or choose another "
            "checkpoint_dir."
        )
    # Kernels will run these trees on these rows, so the file's word is not enough.
    is_same_task = (
        model.task.n_logits == data.task.n_logits and model.task.output == data.task.output
    )
    if not (is_same_task and _is_pooled_from(model.schema, data.rows.schema)):
        raise ValueError(
            f"{name} is damaged: its trees do not fit the columns or the target. Delete it."
        )
    return model


def _holds(path: Path, model: Model) -> bool:
    """Return whether the checkpoint has these trees, which it lacks if it could not be written."""
    with suppress(OSError, ValueError):
        return _digest(Model.load(path).model) == _digest(model)
    return False


def _name_of(value: Any) -> str:
    """A function's `repr` holds its address, which differs in the next process."""
    text = getattr(value, "__qualname__", None) or repr(value)
    return type(value).__qualname__ if " at 0x" in text else text


def _digest(model: Model) -> int:
    return zlib.crc32(model.trees.values.tobytes())


def _is_pooled_from(stored: Schema, read: Schema) -> bool:
    """Return whether a model's schema is that of the data, with some of its levels."""
    return stored.heading == read.heading and all(
        (kept.kind, kept.origin, kept.n_numbers) == (column.kind, column.origin, column.n_numbers)
        and (kept.text or kept.level_codes.keys() <= column.level_codes.keys())
        for kept, column in zip(stored.columns, read.columns, strict=True)
    )
