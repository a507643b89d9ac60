"""A *learner* is one kind of bag member. Whatever it learns becomes features and trees.

So checkpoints, time limits, blending, SHAP and exports see only `Member`.
"""

from collections.abc import Sequence
from typing import ClassVar

from gbtrees.ops.runtime.threads import parallel_map
from gbtrees.training.bag import Bag, Member, MemberRows
from gbtrees.training.config import Context, OutOfTimeError


class Learner:
    """Trains the members of `bag`. The fit's `earlier` bags are trained, and its `later` are not.

    A new kind subclasses this, and is listed in `gbtrees.training.learners`. A variant then asks
    for it by its name, as ``{"learner": name}``.
    """

    name: ClassVar[str]

    def __init__(self, bag: Bag, earlier: Sequence[Bag] = (), later: Sequence[Bag] = ()) -> None:
        self.bag = bag
        self.earlier = earlier
        self.later = later

    def applies(self) -> bool:
        """Return whether it can learn from these rows. If not, its bag stays empty."""
        return True

    def is_wanted(self) -> bool:
        """Return whether it applies, and was not left out for lack of time in an earlier fit."""
        return all(self.bag.most_rounds) and self.applies()

    def fit(self, rows: MemberRows, context: Context) -> Member:
        """Return one member. A slow learner should call ``context.clock.check()`` now and then."""
        raise NotImplementedError

    def fit_bag(self, context: Context) -> None:
        """Fill in the bag. If the time runs out, it stays empty."""
        if not self.is_wanted():
            return
        try:
            self.learn(context)
        except OutOfTimeError:
            self.bag.rounds_in_time = [0] * len(self.bag.members)

    def learn(self, context: Context) -> None:
        """Call `fit` for each member. A learner that takes all the rows at once replaces this."""
        bag = self.bag

        def fit_member(number: int) -> Member:
            rows = bag.rows_of(number, n_threads=1)
            member = self.fit(rows, context)
            member.features = rows.features
            return member

        n_at_once = context.n_threads if context.backend.trains_members_at_once else 1
        bag.members = parallel_map(fit_member, range(len(bag.members)), n_at_once)
