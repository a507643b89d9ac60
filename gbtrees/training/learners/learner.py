"""A *learner* is one kind of bag member. Whatever it learns becomes features and trees.

So checkpoints, time limits, blending, SHAP and exports see only `Member`.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.training.bag import Bag, Member, MemberRows
from gbtrees.training.config import Context, OutOfTimeError


class Learner(ABC):
    """Trains the members of `bag`. `first` is the fit's first bag, unless this is that one.

    A new kind subclasses this, and is listed in `gbtrees.training.learners`. A variant then asks
    for it by its name, as ``{"learner": name}``.
    """

    name: ClassVar[str]

    def __init__(self, bag: Bag, first: Bag | None = None) -> None:
        self.bag = bag
        self.first = first

    def applies(self) -> bool:
        """Return whether it can learn from these rows. If not, its bag stays empty."""
        return True

    @abstractmethod
    def fit(self, rows: MemberRows, context: Context) -> Member:
        """Return one member. A slow learner should call ``context.clock.check()`` now and then."""

    def fit_bag(self, context: Context) -> None:
        """Fill in the bag's members. If the time runs out, it gets none."""
        bag = self.bag
        if not (all(bag.most_rounds) and self.applies()):
            return

        def fit_member(number: int) -> Member:
            rows = bag.rows_of(number, n_threads=1)
            member = self.fit(rows, context)
            member.features = rows.features
            return member

        n_at_once = context.n_threads if context.backend.trains_members_at_once else 1
        try:
            bag.members = parallel_map(fit_member, range(len(bag.members)), n_at_once)
        except OutOfTimeError:
            bag.rounds_in_time = [0] * len(bag.members)
