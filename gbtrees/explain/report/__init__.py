"""The report: one HTML page about a model and some rows. It has no script and loads nothing."""
