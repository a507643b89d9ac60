"""Time and memory at like-for-like settings. See ``python -m benchmarks.speed --help``."""
