"""The default recipe with one part taken out at a time.

Some parts are not parameters, so they are switched off inside the package for the length of a fit.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.accuracy.protocol import Contender
from gbtrees.training import recipe
from gbtrees.training.feature_search import derivation

Patch = Callable[[], AbstractContextManager[Any]]


def _style(**changes: Any) -> Patch:
    style_of = recipe.style_of
    return partial(patch.object, recipe, "style_of", lambda *a: style_of(*a)._replace(**changes))


def _without_family(name: str) -> Patch:
    others = tuple(one for one in derivation._FAMILIES if one[0].__name__ != name)
    return partial(patch.object, derivation, "_FAMILIES", others)


_SETTINGS: dict[str, dict[str, Any]] = {
    "one member": {"n_bags": 1},
    "no oblivious members": {"grow_policy": "depthwise"},
    "no feature sampling": {"max_features": 1.0},
    "Newton leaves": {"leaf_update": "newton"},
    "no derived features": {"derived_features": False},
}
_PATCHES: dict[str, Patch] = {
    "no ridge scores": partial(patch.object, derivation, "_MAX_SCORE_INPUTS", 0),
    "no arithmetic": _without_family("_arithmetic"),
    "no category combinations": _without_family("_combinations"),
    "no split noise": _style(threshold_noise=0.0, feature_noise=0.0),
    "no overshoot": _style(overshoot=1.0),
}
PARTS = {name: Contender("gbtrees", settings) for name, settings in _SETTINGS.items()}
PARTS |= {name: Contender("gbtrees", context=context) for name, context in _PATCHES.items()}
