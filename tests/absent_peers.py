"""Two peers have no wheels for the newest Python. There, a test is skipped when it first uses one.

Skipping at the import would also lose every other test of a file.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec

import pytest

_CLASSES = {
    "catboost": ["CatBoostClassifier", "CatBoostRanker", "CatBoostRegressor"],
    "onnxruntime": ["InferenceSession", "SessionOptions"],
}
# On an earlier Python they install, so their absence is an error.
ABSENT = [name for name in _CLASSES if sys.version_info >= (3, 15) and find_spec(name) is None]


def skip_for(peer):
    pytest.skip(f"{peer} has no wheel for this Python")


class _Unusable:
    """Can be made, as in a list of cases, but skips the test that asks anything of it."""

    def __init__(self, *arguments, **settings):
        pass

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        skip_for(type(self).__module__)


def stand_in_for_absent_peers():
    for peer in ABSENT:
        module = sys.modules[peer] = module_from_spec(ModuleSpec(peer, loader=None))
        for name in _CLASSES[peer]:
            setattr(module, name, type(name, (_Unusable,), {"__module__": peer}))
