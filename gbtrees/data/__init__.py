"""Columns and their values: the schema that a model remembers, and the table that follows it."""
