"""gbtrees beside its peers: run `benchmarks.speed`, `.accuracy` or `.demo` with ``python -m``."""
