"""Every kind of feature. A model's features are learned in this order."""

from gbtrees.features.block import FeatureBlock
from gbtrees.features.kinds.arithmetic import Arithmetic
from gbtrees.features.kinds.calendar import CalendarParts
from gbtrees.features.kinds.codes import CodeGroups, CodeStatistics
from gbtrees.features.kinds.columns import CellNumbers, TextOutputs, Values
from gbtrees.features.kinds.distances import Distances
from gbtrees.features.kinds.hidden_units import HiddenUnits
from gbtrees.features.kinds.levels import Indicators, LevelGroups, Ranks
from gbtrees.features.kinds.newcomers import Newcomers
from gbtrees.features.kinds.ridge import RidgeScores
from gbtrees.features.kinds.statistic import Statistics

KINDS: list[type[FeatureBlock]] = [
    Values,
    Indicators,
    CellNumbers,
    TextOutputs,
    Ranks,
    Statistics,
    LevelGroups,
    CodeStatistics,
    CodeGroups,
    Newcomers,
    CalendarParts,
    Distances,
    Arithmetic,
    RidgeScores,
    HiddenUnits,
]
