"""A model as operations on the single values of one row, which C and SQL then spell out."""
