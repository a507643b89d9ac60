"""The losses that have a logit for each parameter of a distribution."""
