"""The scikit-learn contract. An estimator is its parameters and a `Model`."""
