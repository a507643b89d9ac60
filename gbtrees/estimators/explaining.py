"""The methods that explain and draw a fitted model."""


class Explaining:
    pass
