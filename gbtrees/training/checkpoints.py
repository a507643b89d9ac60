"""A fit's checkpoint: a model file of the trees so far, which also says what fit it is part of."""

import json
import os
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from gbtrees.backends.dask.spec import ClusterError
from gbtrees.data.labels import labels_to_dict
from gbtrees.data.schema import Schema
from gbtrees.model.file.atomic_write import write_atomically
from gbtrees.model.file.format import from_file, to_bytes
from gbtrees.model.file.migrations import reading_of_version_1
from gbtrees.model.model import Model
from gbtrees.training.job import Job
from gbtrees.training.listeners import Journal, Round
from gbtrees.training.settings import Settings
from gbtrees.training.sliced_dataset import SlicedDataset

FILE_NAME = "checkpoint.gbt"

_LEAST_INTERVAL = 1.0  # seconds
_INTERVAL_PER_WRITE = 20  # so writing takes at most about 5% of a fit


@contextmanager
def checkpointing(
    settings: Settings,
    job: Job,
    data: SlicedDataset,
    validation: SlicedDataset | None,
) -> Iterator[Job]:
    """Yield `job`, resuming from the checkpoint if there is one, and writing it as it goes."""
    if not isinstance(settings["checkpoint_dir"], str | os.PathLike):
        raise ValueError(f"checkpoint_dir must be a path; found {settings['checkpoint_dir']!r}.")
    if job.clock.is_limited:
        raise ValueError(
            "time_limit cannot go with checkpoint_dir: members that the clock has stopped would "
            "not resume. Leave one of them unset."
        )
    path = Path(settings["checkpoint_dir"]) / FILE_NAME
    identity = _identity(settings, job, data, validation)
    found = _read(path, identity, job.previous) if path.exists() else None
    resumed = None if found is None else _checked(path, found, job, data)
    latest: Round | None = None
    due, has_warned = 0.0, False

    def write() -> None:
        nonlocal has_warned
        if latest is None or (model := latest.snapshot()) is None:
            return
        stored = settings.stored(model)._replace(checkpoint=identity)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, to_bytes(stored))
        except OSError as error:
            if not has_warned:
                has_warned = True
                warnings.warn(
                    f"The checkpoint {str(path)!r} cannot be written: {error.strerror or error}. "
                    "The fit goes on, and will try again.",
                    stacklevel=2,
                )

    def listen(event: Round) -> None:
        nonlocal latest, due
        latest, start = event, time.monotonic()
        if event.stage == "round ends" and start >= due:
            write()
            now = time.monotonic()
            due = now + max(_LEAST_INTERVAL, _INTERVAL_PER_WRITE * (now - start))

    seed = job.seed if resumed is None else resumed.record.seed
    has_own_functions = callable(settings["loss"]) or not isinstance(settings["scoring"], str)
    job = replace(job, seed=seed, resumed=resumed, has_own_functions=has_own_functions)
    try:
        yield replace(job, listeners=[listen, *job.listeners])
    finally:
        write()


def settings_for_resuming(settings: Settings) -> Settings:
    """Return the settings, or others that read the rows as their checkpoint did."""
    if not isinstance(folder := settings["checkpoint_dir"], str | os.PathLike):
        return settings
    with suppress(OSError, ValueError), (Path(folder) / FILE_NAME).open("rb") as file:
        if (stored := from_file(file, "The checkpoint")).version == 1:
            values = settings.values | reading_of_version_1(stored.model.schema)
            return replace(settings, values=values, keeps_zones=False)
    return settings


@contextmanager
def rescuing(settings: Settings, journal: Journal) -> Iterator[None]:
    """If the cluster fails for good, say where the trees so far are. Save them if need be."""
    try:
        yield
    except ClusterError as error:
        if (model := journal.snapshot()) is None:
            raise
        path = Path(settings["checkpoint_dir"] or "") / FILE_NAME
        use = "the same fit resumes from them"
        if settings["checkpoint_dir"] is None or not _holds(path, model):
            path = Path(tempfile.mkdtemp(prefix="gbtrees-")) / FILE_NAME
            write_atomically(path, to_bytes(settings.stored(model)))
            use = "gbtrees.load reads them"
        raise ClusterError(
            f"{str(error).rstrip('.')}. The {len(model.rounds)} trees so far are in "
            f"{str(path)!r}, and {use}."
        ) from error


def _holds(path: Path, model: Model) -> bool:
    """Return whether the checkpoint has these trees, which it lacks if it could not be written."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        return _digest(from_file(file, "The checkpoint").model) == _digest(model)
    return False


def _identity(
    settings: Settings, job: Job, data: SlicedDataset, validation: SlicedDataset | None
) -> dict[str, Any]:
    """All that the model depends on, under the names that an error gives.

    An absent name counts as None, so make that the usual value of a new one.
    """
    task = job.task
    classes = None if task.classes is None else labels_to_dict(task.classes)
    described = json.dumps([data.schema.to_dict(), classes])
    is_usual = isinstance(settings["text_features"], str)
    identity = {
        "estimator": settings.problem.estimator,
        "training data": [data.checksum(), zlib.crc32(described.encode())],
        "validation data": None if validation is None else validation.checksum(),
        "loss": _name_of(settings["loss"]),
        "scoring": _name_of(settings["scoring"]),
        **task.settings,
        **asdict(job.parameters),
        "monotonic_cst": job.constraints.directions,
        "interaction_cst": job.constraints.groups,
        "random_state": job.seed if isinstance(settings["random_state"], Integral) else None,
        "ndcg_at": getattr(job.loss, "cutoff", None),
        "text_features": None if is_usual else [c.awaits_text for c in data.schema.columns],
        "mixed_precision": bool(settings["mixed_precision"]) or None,
        "warm start": job.previous and _digest(job.previous),
    }
    return json.loads(json.dumps(identity))


def _name_of(value: Any) -> str:
    """A function's `repr` holds its address, which differs in the next process."""
    text = getattr(value, "__qualname__", None) or repr(value)
    return type(value).__qualname__ if " at 0x" in text else text


def _digest(model: Model) -> int:
    return zlib.crc32(model.trees.values.tobytes())


def _checked(path: Path, model: Model, job: Job, data: SlicedDataset) -> Model:
    """Kernels will run these trees on these rows, so the file's word is not enough."""
    is_same_target = (model.task.n_logits, model.task.output) == (
        job.task.n_logits,
        job.task.output,
    )
    if not (is_same_target and _is_pooled_from(model.features.schema, data.schema)):
        raise ValueError(
            f"The checkpoint {str(path)!r} is damaged: its trees do not fit the columns or the "
            "target. Delete it."
        )
    return model


def _is_pooled_from(stored: Schema, read: Schema) -> bool:
    """Return whether a model's schema is that of the data, with some of its levels."""
    return stored.heading == read.heading and all(
        (ours.kind, ours.origin) == (theirs.kind, theirs.origin)
        and (ours.text or ours.level_codes.keys() <= theirs.level_codes.keys())
        for ours, theirs in zip(stored.columns, read.columns, strict=True)
    )


def _read(path: Path, identity: dict[str, Any], previous: Model | None) -> Model | None:
    """None if the checkpoint is that of the finished fit which a warm start now continues."""
    with path.open("rb") as file:
        stored = from_file(file, f"The checkpoint {str(path)!r}")
    model, found = stored.model, stored.checkpoint or {}
    differing = ", ".join(
        name for name in identity | found if found.get(name) != identity.get(name)
    )
    if not differing and model.record.progress:
        return model
    if found and previous is not None and _digest(previous) == _digest(model):
        return None
    fault = f"is from a fit with other data or parameters: {differing}" if found else "is a model"
    raise ValueError(
        f"The checkpoint {str(path)!r} {fault}. Delete it, or choose another checkpoint_dir."
    )
