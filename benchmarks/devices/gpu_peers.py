"""Which other libraries can train on a GPU here, and why the rest cannot."""

import json
import warnings
from importlib.util import find_spec
from typing import Any

from benchmarks.libraries import Trees, like_for_like, make_model
from datasets import make_dense

# What puts each library on the GPU.
GPU_PEERS: dict[str, dict[str, Any]] = {
    "xgboost": {"device": "cuda"},
    "bonsai": {"device": "cuda"},
    "catboost": {"task_type": "GPU"},
    "lightgbm": {"device_type": "cuda"},
}


def reason_for_absence(library: str) -> str | None:
    """Return None if a small fit runs on a GPU."""
    if find_spec(library) is None:
        return "not installed"
    table = make_dense(2000, 4, "binary")
    settings = like_for_like(library, Trees(rounds=1, depth=2)) | GPU_PEERS[library]
    try:
        with warnings.catch_warnings(action="ignore"):
            model = make_model(library, table, threads=1, **settings).fit(table.X, table.y)
    except Exception as error:  # each library has its own, and a missing driver raises others
        return " ".join(str(error).split())[:200]
    if library == "xgboost":  # which only warns, and goes on without a GPU
        device = json.loads(model.get_booster().save_config())["learner"]["generic_param"]["device"]
        if not device.startswith("cuda"):
            return "it finds no GPU, or was built without CUDA"
    return None
