"""A model as one SELECT: a chain of subqueries, each of which computes some scalars."""
