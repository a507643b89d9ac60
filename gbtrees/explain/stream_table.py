"""A model's latest updates as a frame."""

import numpy as np
import pandas as pd

from gbtrees.model.model import Model
from gbtrees.model.stream import LOG_FIELDS


def stream_frame(model: Model) -> pd.DataFrame:
    """Return a row for each logged batch, the oldest first."""
    log = model.record.stream_log
    lines = np.empty((0, len(LOG_FIELDS))) if log is None else log.astype(np.float64)
    frame = pd.DataFrame(lines, columns=LOG_FIELDS).rename_axis("batch")
    return frame.astype({"rows": np.int64, "new_trees": np.int64, "is_refit": bool})
