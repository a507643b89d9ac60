"""The ``gbtrees`` command: it runs a subcommand, and turns every failure into one line."""

import gc
import os
import pkgutil
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# Within `gbtrees.cli.commands`. Only the one that runs is imported.
_COMMANDS = {
    "train": "train:train",
    "update": "monitor:update",
    "predict": "predict:predict",
    "evaluate": "predict:evaluate",
    "report": "monitor:report",
    "drift": "monitor:drift",
    "import": "model_files:import_file",
    "export": "model_files:export",
    "info": "model_files:info",
    "manifest": "manifest:write_manifest",
}
# Libraries read these as they are loaded. Our own threads do the work, while each of OpenBLAS's
# would reserve tens of megabytes, and Arrow's own allocator a gigabyte.
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
_STACK_BYTES = 1 << 20  # of each thread. The usual 8 MiB would count toward a limit on memory
_IS_WHOLE_PROCESS = "numpy" not in sys.modules
_FAILED = 1
_MISUSED = 2
_INTERRUPTED = 130  # this and the next two are 128 plus a signal, as a shell reports them
_PIPE_CLOSED = 141
_TERMINATED = 143


class _Terminated(KeyboardInterrupt):
    """The process got SIGTERM."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    with _importing():
        from gbtrees.cli.options import UsageError, build_parser
        from gbtrees.cli.output import OutputClosedError, say
    try:
        options = build_parser().parse_args(arguments)
        with _importing():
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


@contextmanager
def _importing() -> Iterator[None]:
    """Load libraries as suits the command, unless a program that has its own has called `main`."""
    if not _IS_WHOLE_PROCESS:
        yield
        return
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    threading.stack_size(_STACK_BYTES)
    gc.disable()  # imports make no garbage, and looking for some is a fifth of their time
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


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
