"""Test loss at default settings. See ``python -m benchmarks.accuracy --help``."""
