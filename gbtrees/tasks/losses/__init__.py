"""The losses. To add one, subclass `Loss` or `Elementwise` in a new file, and list it here."""

from gbtrees.tasks.losses import classification, custom, ranking, regression, survival, tweedie
from gbtrees.tasks.losses.base import Loss

# Estimators, model files, the report and the command all find a loss in this list.
LOSSES: list[type[Loss]] = [
    regression.SquaredError,
    regression.AbsoluteError,
    regression.Huber,
    regression.Quantile,
    tweedie.Poisson,
    tweedie.Gamma,
    tweedie.Tweedie,
    regression.PercentageError,
    regression.LogError,
    classification.ShareLogLoss,
    classification.LogLoss,
    custom.CustomRegression,
    custom.CustomClassification,
    ranking.LambdaMart,
    survival.Cox,
    survival.AcceleratedFailureTime,
]
