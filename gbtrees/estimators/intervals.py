"""Prediction intervals and sets."""


class Intervals:
    pass


class Sets:
    pass
