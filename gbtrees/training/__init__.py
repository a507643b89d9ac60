"""From settings and rows to a `Model`."""
