"""A *teacher* is a learner whose model needs the training rows, or is too large to keep.

Its bag gets no members. It lives only during the fit, in which a student learns from it: see
`gbtrees.training.learners.student`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from gbtrees.data.table import Table
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import chunks_of
from gbtrees.training.bag import Lesson
from gbtrees.training.blending import bag_steps, held_out_rows
from gbtrees.training.config import Context
from gbtrees.training.dataset import Part
from gbtrees.training.learners.learner import Learner
from gbtrees.training.learners.student import Student
from gbtrees.training.teaching.blas import one_blas_thread
from gbtrees.training.teaching.coordinates import Coordinates
from gbtrees.training.teaching.covariance import CovarianceTuner
from gbtrees.training.teaching.gaussian_process import GaussianProcess

_CHUNK_ROWS = 50_000


class Examples(NamedTuple):
    """All the training rows, as a teacher sees them."""

    coordinates: Coordinates
    points: Array  # float32 [row, coordinate]
    targets: Array  # float32 [row, logit], standardised. A class is a column of 0 and 1
    weights: Array
    groups: Array | None
    key: int


class Teacher(Learner, ABC):
    """Estimates the mean of each target, or the share of each class."""

    @abstractmethod
    def regress(self, examples: Examples, context: Context) -> tuple[Array, Callable[..., Array]]:
        """Return each row's targets as the other groups predict them, and a function of points."""

    def applies(self) -> bool:
        students = [bag for bag in self.later if bag.variant.get("learner") == Student.name]
        if not students:
            raise ValueError(
                f"A model cannot keep the learner {self.name!r}. End the variants with "
                '{"learner": "student"}, which learns from it.'
            )
        rows = self.bag.rows
        data = rows.data
        if not rows.loss.has_target_as_residual or data.has_offsets or data.has_gaps:
            return False
        settings = rows.tuning.teachers
        is_in_reach = settings.fewest_rows <= len(rows) <= rows.tuning.samples.large
        is_in_reach &= len(rows.link.base) <= settings.most_logits
        return is_in_reach and Student(students[-1], self.earlier).is_wanted()

    @one_blas_thread()
    def learn(self, context: Context) -> None:
        rows = self.bag.rows
        part = rows.data.gather()
        block = part.table.block(slice(None))
        coordinates = Student.coordinates_of(self.earlier[0], block)
        if not len(coordinates):
            return
        targets = rows.loss.level_targets(part.y).T
        weights = np.ones(len(part)) if part.weights is None else part.weights.clip(1e-6)
        means = np.average(targets, axis=0, weights=weights)
        deviation = np.sqrt(np.average(np.square(targets - means).mean(axis=1), weights=weights))
        examples = Examples(
            coordinates=coordinates,
            points=coordinates.of(block),
            targets=np.ascontiguousarray((targets - means) / (deviation or 1), np.float32),
            weights=weights,
            groups=part.groups,
            key=derive_key(derive_key(rows.key, "teachers"), self.bag.first_member),
        )
        held_out, predict = self.regress(examples, context)
        held_out = means + deviation * held_out
        to_logits = self._choose_link(held_out, part)

        @one_blas_thread()
        def logits_of(table: Table) -> Array:
            estimates = []
            for chunk in chunks_of(table.n_rows, _CHUNK_ROWS):
                estimates.append(predict(coordinates.of(table.block(chunk))))
            return to_logits(means + deviation * np.vstack(estimates))

        self.bag.lesson = Lesson(to_logits(held_out), logits_of)

    def _choose_link(self, held_out: Array, part: Part) -> Callable[[Array], Array]:
        """Return the function from estimates to logits that does best on the held-out rows.

        An estimated share can be 0 or less, so it is bent toward a floor. Its logarithm may be too
        timid, so it is multiplied.
        """
        rows = self.bag.rows
        if rows.loss.is_of_errors:
            return lambda means: means.astype(np.float32)

        def link(bend: float, factor: float) -> Callable[[Array], Array]:
            def logs_of(shares: Array) -> Array:
                return np.asarray(factor * np.log(np.logaddexp(0, shares / bend) + 0.1), np.float32)

            def to_logits(shares: Array) -> Array:
                logs = logs_of(shares)
                if rows.loss.output.picks_one_class:
                    return np.asarray(logs - logs.mean(axis=1)[:, None] + rows.link.base.mean())
                return np.asarray(logs - logs_of(1 - shares))

            return to_logits

        settings = rows.tuning.teachers
        links = [link(bend, factor) for bend, factor in product(settings.bends, settings.factors)]
        return min(
            links, key=lambda f: part.derivatives(rows.loss, f(held_out))[2].sum(dtype=float)
        )


class GaussianProcesses(Teacher):
    """For smooth functions, near neighbours, and the effects of levels that have few rows."""

    name = "gaussian_process"

    def regress(self, examples: Examples, context: Context) -> tuple[Array, Callable[..., Array]]:
        settings = self.bag.rows.tuning.process
        tuner = CovarianceTuner(
            coordinates=examples.coordinates,
            points=examples.points,
            targets=examples.targets,
            weights=examples.weights,
            settings=settings,
        )
        process = GaussianProcess(
            covariance=tuner.tune(self._guess_noise(), examples.key, context.clock),
            points=examples.points,
            targets=examples.targets,
            weights=examples.weights,
            groups=examples.groups,
            settings=settings,
            context=context,
        )
        return process.held_out, process.predict

    def _guess_noise(self) -> float:
        """Return about the share of the targets' variance that the first bag leaves."""
        rows = self.bag.rows
        part = held_out_rows(self.earlier[0])
        logits = rows.link.base + bag_steps(self.earlier[0], self.earlier[0])
        left = np.square(part.derivatives(rows.loss, logits)[0]).sum(dtype=float)
        whole = np.square(part.derivatives(rows.loss, rows.link.start(len(part)))[0])
        return float(np.clip(left / (whole.sum(dtype=float) or 1), 1e-3, 1))
