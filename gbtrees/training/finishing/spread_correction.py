"""Widening a parametric distribution to the errors on held-out rows."""

from dataclasses import replace

import numpy as np

from gbtrees.model.model import Model
from gbtrees.tasks.losses.distributions.parametric import SPREAD, Likelihood
from gbtrees.training.blending import HeldOut, to_logits
from gbtrees.training.finishing.step import Finished, Fit


def correct_spread(model: Model, held_out: HeldOut | None, fit: Fit) -> Finished:
    """Move the base logit of the spread to where the held-out rows are likeliest.

    The trees learn it from the errors on their own training rows, which are too small.
    """
    loss = fit.rows.loss
    if held_out is None or not isinstance(loss, Likelihood):
        return model, held_out
    sample = held_out.rows.with_targets(loss, fit.rows.link)
    logits = to_logits(held_out, fit.rows)
    shifts = loss.best_shifts(logits, sample.y, sample.weights, movable=[SPREAD])
    link = model.link._replace(base=(model.link.base + shifts).astype(np.float32))
    corrected = replace(model, link=link).with_record(training_link=model.link)
    return corrected, held_out._replace(raw=held_out.raw + shifts)
