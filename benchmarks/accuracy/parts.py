"""The default recipe with one part taken out at a time.

Some parts are not parameters, so they are switched off inside the package for the length of a fit.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.accuracy.protocol import Contender
from gbtrees.training import recipe
from gbtrees.training.config import tuned

Patch = Callable[[], AbstractContextManager[Any]]


def _options(**changes: Any) -> Patch:
    choose = recipe.choose_options
    return partial(
        patch.object, recipe, "choose_options", lambda *a: replace(choose(*a), **changes)
    )


_SETTINGS: dict[str, dict[str, Any]] = {
    "one member": {"n_bags": 1},
    "no oblivious members": {"grow_policy": "depthwise"},
    "no feature sampling": {"max_features": 1.0},
    "Newton leaves": {"leaf_update": "newton"},
    "no derived features": {"derived_features": False},
}
_PATCHES: dict[str, Patch] = {
    "no ridge scores": partial(tuned, probes={"most_score_inputs": 0}),
    "no arithmetic": partial(tuned, probes={"top_numbers": 0}),
    "no category combinations": partial(tuned, probes={"top_for_pairs": 0, "top_for_triples": 0}),
    "no split noise": _options(threshold_noise=0.0, feature_noise=0.0),
    "no overshoot": _options(overshoot=1.0),
}
PARTS = {name: Contender("gbtrees", settings) for name, settings in _SETTINGS.items()}
PARTS |= {name: Contender("gbtrees", context=context) for name, context in _PATCHES.items()}
