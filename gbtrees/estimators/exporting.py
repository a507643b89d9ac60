"""The methods that export a fitted model."""


class Exporting:
    pass
