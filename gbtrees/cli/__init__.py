"""The ``gbtrees`` command."""
