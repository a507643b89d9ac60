"""What an earlier fit has already decided. A fit asks its `Start`, not an old model."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np

from gbtrees.data.schema import Schema
from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.model import Model
from gbtrees.model.parameters import AUTO, BEST, Parameters
from gbtrees.model.record import TrainingRecord
from gbtrees.ops.trees.ensemble import FEATURE
from gbtrees.tasks.losses.base import Link
from gbtrees.training.bag import Member, split_members
from gbtrees.training.config import Config, draw_seed, warn_user
from gbtrees.training.finishing.carried_forecast import carry_forecast
from gbtrees.training.finishing.step import Fit
from gbtrees.training.online.new_buckets import add_new_buckets
from gbtrees.training.plan import Plan, restore
from gbtrees.training.training_set import TrainingSet

Decided = TypeVar("Decided")

_KEPT_BY_WARM_STARTS = ("n_bags", "derived_features", "max_bins")
_LOSES_UPDATES = (
    "warm_start goes on with the trees for the period of the first fit, so what partial_fit has "
    "learned of later rows is lost. Go on with partial_fit, or fit anew on all the rows."
)
_OTHER_ROWS = (
    "warm_start got other rows than the first fit did. That is sound if they are all new. Rows "
    "that the model has seen leak into its hold-outs and category statistics: fit anew for those."
)
_SEEN_ROWS = (
    "warm_start holds out rows that the first fit trained on, as X_val, early_stopping, "
    "validation_fraction or random_state changed. It stops badly on them, and learns no intervals. "
    "Pass X_val, or fit anew."
)
_CHANGED_ROWS = (
    "The fit cannot go on, since its data gave other rows, or another order, when computed again."
)


@dataclass(frozen=True)
class Start:
    """What a fit goes on from. A new fit has only a seed."""

    seed: int
    previous: Model | None = None  # a finished model that a warm start adds rounds to
    snapshot: Model | None = None  # of this very fit: a checkpoint, or a cluster's last attempt
    is_from_file: bool = False  # the user's functions may have been edited since that snapshot
    rows_are_prepared: bool = False  # under a model's schema, as those of a stream are

    @classmethod
    def of(cls, config: Config, previous: Model | None = None) -> Self:
        """Return the start of a new fit, or of a warm start."""
        seed = draw_seed(config.random_state)
        if previous is None:
            return cls(seed)
        if not isinstance(config.random_state, int):
            seed = previous.record.seed  # or hold-outs would move onto rows that were trained on
        if config.time_column is None:
            previous = replace(previous, forecast=None)
        return cls(seed, previous)

    def resuming(self, snapshot: Model | None, is_from_file: bool) -> Self:
        if snapshot is None:
            return self
        return replace(
            self, seed=snapshot.record.seed, snapshot=snapshot, is_from_file=is_from_file
        )

    @property
    def _model(self) -> Model | None:
        return self.snapshot or self.previous

    @property
    def schema(self) -> Schema | None:
        return None if self._model is None else self._model.schema

    @property
    def features(self) -> FeatureSet | None:
        return None if self._model is None else self._model.features

    @property
    def link(self) -> Link | None:
        return None if self._model is None else self._model.record.training_link or self._model.link

    @property
    def may_group_copies(self) -> bool:
        """On the rows of an earlier fit, the hold-outs must stay where they were."""
        return self._model is None or self._model.record.groups_copies

    @property
    def is_warm(self) -> bool:
        return self.previous is not None

    @property
    def grew_leafwise(self) -> bool:
        return self.previous is not None and self.previous.parameters.grow_policy == "leafwise"

    def restore(self, today: Decided, *path: str) -> Decided:
        """Return the part of a plan at `path` as the snapshot has it, or else `today`'s."""
        stored = {} if self.snapshot is None else self.snapshot.record.plan or {}
        try:
            for name in path:
                stored = stored.get(name, {})
            return restore(today, stored) if stored else today
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"The checkpoint is damaged: {error} Delete it.") from error

    def continue_plan(self, today: Plan) -> Plan:
        """Return the plan of the snapshot, or `today`'s with the spare features of a warm start."""
        if (previous := self.previous) is not None:
            hedged = replace(
                today,
                n_spare_features=previous.record.n_spare_features,
                has_spare_scores=previous.record.has_spare_scores,
            )
            variant = today.parameters.bags[0]
            owners = np.repeat(previous.members, np.diff(previous.trees.starts))
            is_usual = ~np.isin(owners, list(today.hedging_members(variant)))
            tested = previous.trees.nodes[is_usual, FEATURE]
            # A stream may have added features, or given any member trees on the spare ones.
            if hedged.allowed_features(variant, previous.features)[tested[tested >= 0]].all():
                today = hedged
        return self.restore(today)

    def parameters(self, asked: Parameters) -> Parameters:
        """Return the user's parameters, with every "auto" resolved that an earlier fit settles."""
        if self.previous is not None:
            asked = _continue_parameters(asked, self.previous)
        if self.snapshot is None:
            return asked
        stored = asdict(self.snapshot.parameters)
        if any(value not in (AUTO, stored[name]) for name, value in asdict(asked).items()):
            raise ValueError(
                "The checkpoint is damaged: it has other parameters than it says. Delete it."
            )
        return self.snapshot.parameters

    def members(self, n_members: int) -> list[Member]:
        """Return the members as far as they have been trained."""
        if self._model is None:
            return [Member() for _ in range(n_members)]
        members = split_members(self._model, self._model.record.curves)
        if self.snapshot is not None:
            for member, progress in zip(members, self.snapshot.record.progress, strict=False):
                member.progress = progress
        return members

    def has_other_rows(self, fingerprint: int) -> bool:
        """Return whether the features were learned from other rows than those of `fingerprint`."""
        if self.previous is not None:
            return fingerprint != self.previous.record.fingerprint
        # A file has a checksum of all its rows as they were read, however they were prepared then.
        if self.snapshot is None or self.is_from_file:
            return False
        if fingerprint != self.snapshot.record.fingerprint:
            raise RuntimeError(_CHANGED_ROWS)
        return False

    def with_buckets_for(self, rows: TrainingSet, plan: Plan) -> tuple[Self, Plan]:
        """Give the model of a warm start any buckets that other rows than its own call for."""
        if self.previous is None or self.snapshot is not None or not rows.has_fixed_features:
            return self, plan
        sample = rows.data.sample(plan.tuning.samples.medium, rows.key).gather()
        previous = add_new_buckets(self.previous, sample.table, plan.tuning.stream)
        if len(previous.features) > len(self.previous.features):
            plan = replace(plan, n_spare_features=0)  # which are known by being the last
        return replace(self, previous=previous), plan

    def continue_forecast(self, model: Model, fit: Fit) -> Model:
        """On other rows, carry a warm start's forecast over. On the same, it was learned anew."""
        if self.previous is None or self.previous.forecast is None:
            return model
        if fit.rows.has_fixed_features:
            return carry_forecast(self.previous, model, fit)
        if self.previous.forecast.stream is not None:
            warn_user(_LOSES_UPDATES)
        return model

    def continue_record(self, record: TrainingRecord) -> TrainingRecord:
        """Return the record of this fit, with what a warm start keeps. Warn of any leak."""
        if self.previous is None:
            return record
        old = self.previous.record
        has_folds = record.has_unseen_folds
        if record.fingerprint != old.fingerprint:
            learned_targets = any(block.reads_targets for block in self.previous.features.blocks)
            if has_folds or learned_targets:
                warn_user(_OTHER_ROWS)
        elif has_folds and not (old.has_unseen_folds and _folds_of(old) == _folds_of(record)):
            warn_user(_SEEN_ROWS)
            has_folds = False
        return replace(
            record,
            fingerprint=old.fingerprint,
            mean_weight=old.mean_weight,
            has_offset=old.has_offset or record.has_offset,
            has_unseen_folds=has_folds,
        )


def _folds_of(record: TrainingRecord) -> tuple[int, float]:
    return record.seed, record.parameters.validation_fraction


def _continue_parameters(asked: Parameters, previous: Model) -> Parameters:
    """A warm start keeps the bag, and any automatic value that depended on the round budget."""
    old = previous.parameters
    asks_for_several = asked.variants != AUTO and len(asked.bags) > 1
    if asked.preset == BEST or asks_for_several or len(old.bags) > 1:
        raise ValueError(
            'warm_start cannot add rounds to weighted variants, such as those of preset="best". '
            "Use partial_fit, or fit anew."
        )
    kept: dict[str, Any] = {name: getattr(old, name) for name in _KEPT_BY_WARM_STARTS}
    for name, value in kept.items():
        if (new := getattr(asked, name)) not in (AUTO, value):
            raise ValueError(f"warm_start cannot change {name} from {value} to {new}.")
    if asked.n_estimators != AUTO and asked.n_estimators < previous.n_rounds:
        raise ValueError(
            f"With warm_start, n_estimators={asked.n_estimators} must be at least the "
            f"{previous.n_rounds} rounds already fitted."
        )
    if asked.learning_rate == AUTO:
        kept["learning_rate"] = old.learning_rate
    if asked.validation_fraction == AUTO and previous.record.has_unseen_folds:
        # An earlier release may have chosen otherwise, and other hold-outs were trained on.
        kept["validation_fraction"] = old.validation_fraction
    return replace(asked, **kept)
