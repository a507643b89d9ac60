"""Choosing the cut points of a classifier that stops on kappa."""

from gbtrees.model.model import Model
from gbtrees.tasks.kappa import CutPoints
from gbtrees.training.blending import HeldOut, predict_sample
from gbtrees.training.finishing.step import Finished, Fit


def choose_cut_points(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Make `predict` aim at kappa. If no rows were held out, some training rows stand in."""
    sample = held_out or predict_sample(model, fit.data.rows, fit.rows)
    ranks = fit.data.target.ranks
    assert ranks is not None
    probabilities = model.task.output.inverse_link(sample.raw)
    cut_points = CutPoints.fit(ranks, probabilities, sample.rows.y, sample.rows.weights)
    return model.with_same_splits(task=model.task._replace(cut_points=cut_points)), held_out
