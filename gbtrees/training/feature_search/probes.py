"""A *probe* is a few quick, early-stopped members on a sample of the rows."""

from dataclasses import dataclass
from typing import NamedTuple

from gbtrees.features.feature_set import FeatureSet
from gbtrees.model.record import VALIDATION
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.training.bag import Bag, stack_curves
from gbtrees.training.config import Context
from gbtrees.training.learners.trees import quick_fit
from gbtrees.training.plan import BagSettings
from gbtrees.training.splits import Folds, hold_outs
from gbtrees.training.training_set import TrainingSet
from gbtrees.training.tuning import ALL_FEATURES


class Probe(NamedTuple):
    """How a set of features did."""

    loss: float  # on the held-out rows, summed over the members
    gains: Array  # by feature
    bag: Bag

    def beats(self, other: "Probe", least_gain: float) -> bool:
        return other.loss - self.loss > least_gain * abs(other.loss)

    def column_gains(self) -> Array:
        return self.gains @ self.bag.features.source_shares()


@dataclass(frozen=True)
class Prober:
    """Runs probes, all on the same sample and folds so that their losses compare."""

    rows: TrainingSet
    folds: Folds
    settings: BagSettings
    context: Context

    @staticmethod
    def of(
        rows: TrainingSet, n_rows: int, settings: BagSettings, context: Context
    ) -> "Prober | None":
        """Return a prober on about `n_rows` of the rows, unless they are too few for a verdict."""
        probes = rows.tuning.probes
        key = derive_key(rows.key, "probes")
        sample = rows.sample(n_rows, key)
        folds = hold_outs(sample.data, derive_key(key, "folds"), rows.tuning)
        if folds.n_places < (probes.fewest_labels if sample.data.has_classes else 2):
            return None
        n_bags = 4 if len(sample) < probes.few_rows else 2
        settings = settings.changed(
            probes.parameters | {"n_bags": n_bags},
            overshoot=1.0,
            fewest_tree_features=ALL_FEATURES,  # or its few trees would pass over some candidates
        )
        return Prober(sample, folds, settings, context)

    def run(self, features: FeatureSet, allowed: Array | None = None) -> Probe:
        bag = quick_fit(self.rows, features, self.settings, self.context, self.folds, allowed)
        if self.settings.options.stops_together:
            loss = float(stack_curves(bag.members)[VALIDATION].sum(axis=0).min())
        else:
            loss = sum(min(member.curves[VALIDATION]) for member in bag.members)
        loss = self.rows.loss.comparable(loss, len(bag.members))
        return Probe(loss, bag.ensemble().feature_gains(), bag)
