"""The ``gbtrees`` command: it runs a subcommand, and turns every failure into one line."""

import os
import pkgutil
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gbtrees.cli.options import UsageError, build_parser
from gbtrees.cli.output import OutputClosedError, say

# Within `gbtrees.cli.commands`. Only the one that runs is imported.
_COMMANDS = {
    "train": "train:train",
    "update": "predict:update",
    "predict": "predict:predict",
    "evaluate": "predict:evaluate",
    "report": "predict:report",
    "drift": "predict:drift",
    "import": "model_files:import_file",
    "export": "model_files:export",
    "info": "model_files:info",
    "manifest": "manifest:write_manifest",
}
_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130  # this and the next two are 128 plus a signal, as a shell reports them
_PIPE_CLOSED = 141
_TERMINATED = 143


class _Terminated(KeyboardInterrupt):
    """The process got SIGTERM."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    try:
        options = build_parser().parse_args(arguments)
        command = pkgutil.resolve_name(f"gbtrees.cli.commands.{_COMMANDS[options.command]}")
        with _unwinding_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"gbtrees: warning: {message}")
            command(options)
    except UsageError as error:
        say(f"gbtrees: error: {error}")
        return _MISUSED
    except KeyboardInterrupt as error:
        say("gbtrees: interrupted")
        return _TERMINATED if isinstance(error, _Terminated) else _INTERRUPTED
    except OutputClosedError:
        return _PIPE_CLOSED
    except Exception as error:
        if os.environ.get("GBTREES_TRACEBACK"):
            raise
        say(f"gbtrees: error: {_describe(error)}")
        return _FAILED
    return 0


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{os.fspath(error.filename)!r}: {error.strerror}."
    if isinstance(error, MemoryError):
        return "Out of memory."
    if isinstance(error, ImportError | OSError | RuntimeError | TypeError | ValueError):
        return str(error)
    return f"{type(error).__name__}: {error} (GBTREES_TRACEBACK=1 shows where)."


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that a local cluster is closed and a temporary file removed, as after Ctrl-C."""

    def unwind(*_: object) -> None:
        raise _Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
