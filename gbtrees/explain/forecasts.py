"""A model's forecast in the user's terms."""

from typing import Any

import numpy as np
import pandas as pd

from gbtrees.explain.units import decode, value_text
from gbtrees.model.model import Model

_DAY = 86_400


def describe_forecast(model: Model) -> dict[str, Any] | None:
    if (forecast := model.forecast) is None:
        return None
    schema, trend = model.features.schema, forecast.trend
    column = schema.columns[forecast.column]
    slope = np.zeros(len(model.link.base)) if trend is None else trend.slopes[-1] * model.link.scale
    return {
        "column": column.name,
        "end": pd.Index(decode(column, np.array([forecast.end])))[0],
        **forecast.choices,
        "slope": (slope * (1 if column.kind == "number" else _DAY)).squeeze().tolist(),
        "series": [] if trend is None else [schema.names[j] for j in trend.columns],
        "trees": int((model.members >= forecast.first_member).sum()),
    }


def forecast_sentence(model: Model) -> str:
    """Return what the model does about time, or "" if nothing."""
    if (facts := describe_forecast(model)) is None:
        return ""
    each = f" for each {' and '.join(map(repr, facts['series']))}" * bool(facts["series"])
    trend = f", with a trend{each}" * (facts["trend"] != "none")
    return (
        f"Column {facts['column']!r} orders the rows. Those after {value_text(facts['end'])} get "
        f"trees that were validated on later rows{trend}."
    )
