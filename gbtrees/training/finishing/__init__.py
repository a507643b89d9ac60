"""Every finishing step, in order. The recipe leaves out those that a fit does not need."""

from gbtrees.training.finishing.calibration import calibrate
from gbtrees.training.finishing.cut_points import choose_cut_points
from gbtrees.training.finishing.forecast import add_forecast
from gbtrees.training.finishing.importances import discount_importances
from gbtrees.training.finishing.small_steps import (
    add_training_profile,
    correct_bias,
    keep_stream_rows,
    predict_validation,
    start_stream,
)
from gbtrees.training.finishing.spread_correction import correct_spread
from gbtrees.training.finishing.step import Step
from gbtrees.training.finishing.unseen_missing import expect_blanks

STEPS: dict[str, Step] = {
    "unseen_missing": expect_blanks,
    "validation": predict_validation,
    "importances": discount_importances,
    "stream": start_stream,
    "bias_correction": correct_bias,
    "spread_correction": correct_spread,
    "profile": add_training_profile,
    "forecast": add_forecast,
    "cut_points": choose_cut_points,
    "stream_rows": keep_stream_rows,
    "calibration": calibrate,
}
