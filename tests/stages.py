"""What the stages of a fit take, so that each can be tested without a whole fit."""

from inside import config_of

from gbtrees import GBTreesRegressor
from gbtrees.backends.threads import ThreadBackend
from gbtrees.data.inputs.arguments import RowArguments
from gbtrees.training import recipe
from gbtrees.training.arguments import read_arguments
from gbtrees.training.config import Context
from gbtrees.training.preparation.prepare import prepare_rows
from gbtrees.training.splits import find_splits
from gbtrees.training.start import Start
from gbtrees.training.training_set import to_training_set

CONTEXT = Context(ThreadBackend(), n_threads=1)


def read(X, y, estimator=None, **arguments):
    """The data as it is read, and the config."""
    config = config_of(estimator or GBTreesRegressor())
    return read_arguments(config, RowArguments(X, y, **arguments)), config


def planned(X, y, estimator=None, **arguments):
    """The prepared data, its splits and its plan."""
    data, config = read(X, y, estimator, **arguments)
    preparation = recipe.choose_preparation(data, config, Start(seed=0))
    data, splits = find_splits(prepare_rows(data, preparation, stored=None), preparation)
    return data, splits, recipe.choose_plan(data, splits, preparation, config, Start(seed=0))


def training_set(X, y, estimator=None, **arguments):
    data, _, plan = planned(X, y, estimator, **arguments)
    return to_training_set(data, plan, CONTEXT.n_threads)
