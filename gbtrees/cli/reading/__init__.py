"""From a data file to the arguments of an estimator's methods."""
