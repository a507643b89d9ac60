"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra of gbtrees brings what it lacks."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name or module}, which is not installed. Install gbtrees with its "
            f'"{extra}" extra: pip install ".[{extra}]" in a checkout.'
        ) from error
