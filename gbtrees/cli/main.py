"""The ``gbtrees`` command: it runs a subcommand, and turns every failure into one line."""

import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gbtrees.cli.commands.importing import import_file
from gbtrees.cli.commands.info import info
from gbtrees.cli.commands.manifest import write_manifest
from gbtrees.cli.commands.predict import drift, evaluate, predict, report
from gbtrees.cli.commands.train import train
from gbtrees.cli.files import OutputClosedError
from gbtrees.cli.messages import say
from gbtrees.cli.options import UsageError, build_parser

_COMMANDS = {
    "train": train,
    "predict": predict,
    "evaluate": evaluate,
    "report": report,
    "drift": drift,
    "import": import_file,
    "info": info,
    "manifest": write_manifest,
}
_FAILED, _MISUSED = 1, 2
_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143  # as a shell reports these signals


class _Terminated(KeyboardInterrupt):
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    try:
        options = build_parser().parse_args(arguments)
        with _unwinding_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"gbtrees: warning: {message}")
            _COMMANDS[options.command](options)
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
