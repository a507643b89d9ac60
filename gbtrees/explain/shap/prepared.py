"""Each model's explainer, prepared once for as long as the model lives."""

from weakref import WeakKeyDictionary

from gbtrees.explain.shap.explainer import Explainer
from gbtrees.explain.shap.forecasts import ForecastExplainer
from gbtrees.model.model import Model

_PREPARED: WeakKeyDictionary[Model, Explainer] = WeakKeyDictionary()


def explainer_of(model: Model) -> Explainer:
    if model not in _PREPARED:
        forecast = model.forecast
        _PREPARED[model] = (
            Explainer(model) if forecast is None else ForecastExplainer(model, forecast)
        )
    return _PREPARED[model]
