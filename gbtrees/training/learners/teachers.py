"""A *teacher* is a learner whose model needs the training rows, or is too large to keep.

Its bag gets no members. It lives only during the fit, in which a student learns from it: see
`gbtrees.training.learners.student`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from itertools import product

import numpy as np

from gbtrees.data.table import Table
from gbtrees.ops.arrays import Array
from gbtrees.ops.randomness import derive_key
from gbtrees.ops.runtime.threads import chunks_of, parallel_map
from gbtrees.training.bag import Lesson
from gbtrees.training.blending import bag_steps, held_out_rows
from gbtrees.training.config import Context
from gbtrees.training.dataset import Dataset, Part
from gbtrees.training.descent import Examples, Schedule, descend
from gbtrees.training.learners.learner import Learner
from gbtrees.training.learners.student import Student
from gbtrees.training.teaching.blas import one_blas_thread
from gbtrees.training.teaching.coordinates import Coordinates
from gbtrees.training.teaching.covariance import CovarianceTuner
from gbtrees.training.teaching.deep_network import DeepNetwork
from gbtrees.training.teaching.gaussian_process import GaussianProcess

_CHUNK_ROWS = 50_000


Predict = Callable[[Array], Array]  # from ``points[row, coordinate]`` to ``[row, logit]``


class Teacher(Learner, ABC):
    """Learns from all the rows at once, as points."""

    @abstractmethod
    def teach(
        self, coordinates: Coordinates, examples: Examples, context: Context
    ) -> tuple[Array, Predict]:
        """Return each row's logits as if it had been held out, and those of any other points."""

    def applies(self) -> bool:
        students = [bag for bag in self.later if bag.variant.get("learner") == Student.name]
        if not students:
            raise ValueError(
                f"A model cannot keep the learner {self.name!r}. End the variants with "
                '{"learner": "student"}, which learns from it.'
            )
        rows = self.bag.rows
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
        held_out, predict = self.teach(coordinates, Examples(coordinates.of(block), part), context)

        @one_blas_thread()
        def logits_of(table: Table) -> Array:
            chunks = chunks_of(table.n_rows, _CHUNK_ROWS)
            return np.vstack([predict(coordinates.of(table.block(chunk))) for chunk in chunks])

        self.bag.lesson = Lesson(held_out, logits_of)

    @property
    def key(self) -> int:
        return derive_key(derive_key(self.bag.rows.key, "teachers"), self.bag.first_member)

    @cached_property
    def noise(self) -> float:
        """About the share of the targets' variance that the first bag leaves."""
        rows = self.bag.rows
        part = held_out_rows(self.earlier[0])
        start = rows.link.start(len(part), part.offsets)
        logits = start + bag_steps(self.earlier[0], self.earlier[0])
        left = np.square(part.derivatives(rows.loss, logits)[0]).sum(dtype=float)
        whole = np.square(part.derivatives(rows.loss, start)[0]).sum(dtype=float)
        return float(np.clip(np.nan_to_num(left / (whole or 1), nan=1), 1e-3, 1))


class GaussianProcesses(Teacher):
    """For smooth functions and near neighbours. It estimates means, or the shares of classes."""

    name = "gaussian_process"

    def applies(self) -> bool:
        rows = self.bag.rows
        has_plain_targets = not (rows.data.has_offsets or rows.data.has_gaps)
        return super().applies() and rows.loss.has_target_as_residual and has_plain_targets

    def teach(
        self, coordinates: Coordinates, examples: Examples, context: Context
    ) -> tuple[Array, Predict]:
        rows = self.bag.rows
        points, part = examples
        targets = rows.loss.level_targets(part.y).T
        weights = np.ones(len(part)) if part.weights is None else part.weights.clip(1e-6)
        means = np.average(targets, axis=0, weights=weights)
        deviation = np.sqrt(np.average(np.square(targets - means).mean(axis=1), weights=weights))
        targets = np.ascontiguousarray((targets - means) / (deviation or 1), np.float32)
        tuner = CovarianceTuner(
            coordinates=coordinates,
            points=points,
            targets=targets,
            weights=weights,
            settings=rows.tuning.process,
        )
        process = GaussianProcess(
            covariance=tuner.tune(self.noise, self.key, context.clock),
            points=points,
            targets=targets,
            weights=weights,
            groups=part.groups,
            settings=rows.tuning.process,
            context=context,
        )
        held_out = means + deviation * process.held_out
        to_logits = self._choose_link(held_out, part)

        def predict(points: Array) -> Array:
            return to_logits(means + deviation * process.predict(points))

        return to_logits(held_out), predict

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


class DeepNetworks(Teacher):
    """For functions of many columns at once. Each network has the rows of one member."""

    name = "deep_network"

    def teach(
        self, coordinates: Coordinates, examples: Examples, context: Context
    ) -> tuple[Array, Predict]:
        bag = self.bag
        rows = bag.rows
        numbers = [number for number, member in enumerate(self.earlier[0].members) if member.trees]
        held_out = rows.link.start(len(rows))

        def train(number: int) -> DeepNetwork:
            key = derive_key(self.key, number)
            training, validation = self._split(coordinates, examples, number)
            network = DeepNetwork(
                coordinates=coordinates,
                points=examples.inputs,
                n_logits=len(rows.link.base),
                settings=rows.tuning.deep,
                key=key,
            )
            schedule = self._schedule(len(training.part), key)
            descend(network, rows, training, validation, schedule, context.clock)
            return network

        def logits_of(network: DeepNetwork, points: Array) -> Array:
            return network.add_logits(points, rows.link.start(len(points)))

        def predict(points: Array) -> Array:
            each = parallel_map(lambda net: logits_of(net, points), networks, context.n_threads)
            return np.asarray(np.mean(each, axis=0))

        networks = parallel_map(train, numbers, context.n_threads)
        if not isinstance(bag.held_out, Dataset):
            # As for any bag, a row is predicted by the first member that holds it out.
            for number, network in reversed(list(zip(numbers, networks, strict=True))):
                is_held = bag.is_held(number).join(np.asarray)
                held_out[is_held] = logits_of(network, examples.inputs[is_held])
        return held_out, predict

    def _split(
        self, coordinates: Coordinates, examples: Examples, number: int
    ) -> tuple[Examples, Examples]:
        """Return the rows that one network trains on, and some that it is checked on."""
        bag = self.bag
        n_checked = bag.rows.tuning.samples.small
        if isinstance(bag.held_out, Dataset):
            part = bag.held_out.sample(n_checked, self.key).gather()
            return examples, Examples(coordinates.of(part.table.block(slice(None))), part)
        is_held = bag.is_held(number).join(np.asarray)
        held = np.flatnonzero(is_held)
        checked = held[:: math.ceil(len(held) / n_checked)]
        return examples.take(np.flatnonzero(~is_held)), examples.take(checked)

    def _schedule(self, n_rows: int, key: int) -> Schedule:
        tuning = self.bag.rows.tuning
        settings = tuning.deep
        batch_rows = tuning.network.batch_rows * (1 if n_rows < tuning.samples.small else 2)
        share = min(settings.low_noise / self.noise, 1) ** 0.7
        n_steps = max(settings.epochs * n_rows / batch_rows, share * settings.fewest_steps)
        return Schedule(
            batch_rows=batch_rows,
            n_steps=math.ceil(min(n_steps, share * settings.most_steps)),
            rate=settings.rate,
            decay=settings.least_decay + settings.decay_rows * self.noise / n_rows,
            key=key,
        )
