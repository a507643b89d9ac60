"""The losses. To add one, subclass `Loss` or `Elementwise` in a new file, and list it here."""

from gbtrees.tasks.losses import (
    classification,
    custom,
    ordinal,
    ranking,
    regression,
    survival,
    tweedie,
)
from gbtrees.tasks.losses.base import Loss
from gbtrees.tasks.losses.distributions import (
    negative_binomial,
    normal,
    student_t,
    zero_inflated_gamma,
)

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
    normal.Normal,
    normal.LogNormal,
    student_t.StudentT,
    negative_binomial.NegativeBinomial,
    zero_inflated_gamma.ZeroInflatedGamma,
    classification.LogLoss,
    ordinal.Ordinal,
    custom.CustomRegression,
    custom.CustomClassification,
    ranking.LambdaMart,
    survival.Cox,
    survival.AcceleratedFailureTime,
]
