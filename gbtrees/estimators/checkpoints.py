"""A fit's checkpoint: a model file of the trees so far, which also says what fit it is part of."""

import copy
import json
import os
import tempfile
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gbtrees.backends.cluster.errors import ClusterError
from gbtrees.data.labels import labels_to_dict
from gbtrees.data.schema import Schema
from gbtrees.estimators.recovery import Journal
from gbtrees.estimators.state import Fitted, from_file, to_bytes
from gbtrees.model.atomic_write import write_atomically
from gbtrees.training.fit import Job
from gbtrees.training.record import Fit, Round
from gbtrees.training.sliced import Sliced

if TYPE_CHECKING:
    from gbtrees.estimators.base import GBTrees

FILE_NAME = "checkpoint.gbt"
_SINCE_VERSION_2 = ("min_child_weight", "min_split_gain", "colsample_bytree")

_LEAST_INTERVAL = 1.0  # seconds
_INTERVAL_PER_WRITE = 20  # so writing takes at most about 5% of a fit


@contextmanager
def checkpointing(
    estimator: "GBTrees",
    job: Job,
    state_of: Callable[[Any], Fitted],
    data: Sliced,
    validation: Sliced | None,
) -> Iterator[Job]:
    """`job`, resuming from the checkpoint if there is one, and writing it as it goes and ends."""
    if not isinstance(estimator.checkpoint_dir, str | os.PathLike):
        raise ValueError(f"checkpoint_dir must be a path; found {estimator.checkpoint_dir!r}.")
    path = Path(estimator.checkpoint_dir) / FILE_NAME
    identity = _identity(estimator, job, state_of(None), data, validation)
    found = _read(path, identity, job.previous) if path.exists() else None
    resumed = None if found is None else _checked(path, found, job, data)
    latest: Round | None = None
    due, has_warned = 0.0, False

    def write() -> None:
        nonlocal has_warned
        if latest is None or (record := latest.snapshot()) is None:
            return
        stored = estimator._stored(state_of(record))._replace(checkpoint=identity)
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

    seed = job.seed if resumed is None else resumed.seed
    has_own_functions = callable(estimator.loss) or not isinstance(estimator.scoring, str)
    job = replace(job, seed=seed, resumed=resumed, has_own_functions=has_own_functions)
    try:
        yield replace(job, listeners=[listen, *job.listeners])
    finally:
        write()


def reader_for_resuming(estimator: "GBTrees") -> "GBTrees":
    """Return the estimator, or a copy that reads the rows as its checkpoint did.

    A fit of format version 1 took all text for categories, and all times in UTC and in no order.
    """
    if not isinstance(estimator.checkpoint_dir, str | os.PathLike):
        return estimator
    with (
        suppress(OSError, ValueError),
        (Path(estimator.checkpoint_dir) / FILE_NAME).open("rb") as file,
    ):
        stored = from_file(file, "The checkpoint")
        if stored.version == 1:
            columns, estimator = (
                stored.fitted.fit.model.features.schema.columns,
                copy.copy(estimator),
            )
            estimator.categorical_features = [column.kind == "category" for column in columns]
            estimator.time_column, estimator._keeps_zones = None, False
    return estimator


@contextmanager
def rescuing(estimator: "GBTrees", journal: Journal) -> Iterator[None]:
    """If the cluster fails for good, say where the trees so far are. Save them if need be."""
    try:
        yield
    except ClusterError as error:
        if not (journal.state_of and (record := journal.snapshot())):
            raise
        path, use = (
            Path(estimator.checkpoint_dir or "") / FILE_NAME,
            "the same fit resumes from them",
        )
        if estimator.checkpoint_dir is None or not _holds(path, record):
            path = Path(tempfile.mkdtemp(prefix="gbtrees-")) / FILE_NAME
            write_atomically(path, to_bytes(estimator._stored(journal.state_of(record))))
            use = "gbtrees.load reads them"
        raise ClusterError(
            f"{str(error).rstrip('.')}. The {len(record.model.rounds)} trees so far are in "
            f"{str(path)!r}, and {use}."
        ) from error


def _holds(path: Path, record: Fit) -> bool:
    """Return whether the checkpoint has these trees, which it lacks if it could not be written."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        return _digest(from_file(file, "The checkpoint").fitted.fit) == _digest(record)
    return False


def _identity(
    estimator: "GBTrees", job: Job, state: Fitted, data: Sliced, validation: Sliced | None
) -> dict[str, Any]:
    """All that the model depends on, under the names that an error gives.

    An absent name counts as None, so make that the usual value of a new one.
    """
    classes = None if state.classes is None else labels_to_dict(state.classes)
    described = json.dumps([data.schema.to_dict(), classes])
    is_usual = isinstance(estimator.text_features, str)
    identity = {
        "estimator": estimator._KIND,
        "training data": [data.checksum(), zlib.crc32(described.encode())],
        "validation data": None if validation is None else validation.checksum(),
        "loss": _name_of(estimator.loss),
        "scoring": _name_of(estimator.scoring),
        **state.settings,
        **asdict(job.parameters),
        **{name: None for name in _SINCE_VERSION_2 if getattr(job.parameters, name) == "auto"},
        "monotonic_cst": job.constraints.directions,
        "interaction_cst": job.constraints.groups,
        "random_state": job.seed if isinstance(estimator.random_state, Integral) else None,
        "ndcg_at": getattr(job.loss, "cutoff", None),
        "text_features": None if is_usual else [c.awaits_text for c in data.schema.columns],
        "mixed_precision": bool(estimator.mixed_precision) or None,
        "warm start": job.previous and _digest(job.previous),
    }
    return json.loads(json.dumps(identity))


def _name_of(value: Any) -> str:
    """A function's `repr` holds its address, which differs in the next process."""
    text = getattr(value, "__qualname__", None) or repr(value)
    return type(value).__qualname__ if " at 0x" in text else text


def _digest(record: Fit) -> int:
    return zlib.crc32(record.model.trees.values.tobytes())


def _checked(path: Path, found: Fitted, job: Job, data: Sliced) -> Fit:
    """Kernels will run these trees on these rows, so the file's word is not enough."""
    model, n_logits = found.fit.model, data.y.collect(job.loss.n_logits)[0]
    is_same_target = (len(model.link.base), found.output) == (n_logits, job.loss.output)
    if not (is_same_target and _is_pooled_from(model.features.schema, data.schema)):
        raise ValueError(
            f"The checkpoint {str(path)!r} is damaged: its trees do not fit the columns or the "
            "target. Delete it."
        )
    return found.fit


def _is_pooled_from(stored: Schema, read: Schema) -> bool:
    """Return whether a model's schema is that of the data, with some of its levels."""
    return stored.heading == read.heading and all(
        (ours.kind, ours.origin) == (theirs.kind, theirs.origin)
        and (ours.text or ours.level_codes.keys() <= theirs.level_codes.keys())
        for ours, theirs in zip(stored.columns, read.columns, strict=True)
    )


def _read(path: Path, identity: dict[str, Any], previous: Fit | None) -> Fitted | None:
    """None if the checkpoint is that of the finished fit which a warm start now continues."""
    with path.open("rb") as file:
        stored = from_file(file, f"The checkpoint {str(path)!r}")
    record, found = stored.fitted.fit, stored.checkpoint or {}
    differing = ", ".join(
        name for name in identity | found if found.get(name) != identity.get(name)
    )
    if not differing and record.progress:
        return stored.fitted
    if found and previous is not None and _digest(previous) == _digest(record):
        return None
    fault = f"is from a fit with other data or parameters: {differing}" if found else "is a model"
    raise ValueError(
        f"The checkpoint {str(path)!r} {fault}. Delete it, or choose another checkpoint_dir."
    )
