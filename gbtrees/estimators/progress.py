"""What `verbose` shows: a progress bar, and then the choices that the fit made."""

import io
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape
from typing import Any

from tqdm import tqdm

from gbtrees.explain.choices import choices_of
from gbtrees.model.model import Model
from gbtrees.training.listeners import Round


@contextmanager
def progress_bar(verbose: int) -> Iterator[Callable[[Round], None] | None]:
    """Yield a listener that counts the trees of all bag members, or None if not `verbose`."""
    if not verbose or sys.stderr is None:
        yield None
        return
    lock = threading.Lock()
    least = math.inf
    done: dict[int, int] = {}
    with _open_bar() as bar:

        def on_round(event: Round) -> None:
            nonlocal least
            if event.stage != "round ends":
                return
            known = {"train": event.training_loss, "validation": event.held_out_loss}
            losses = ", ".join(f"{name}={x:.5g}" for name, x in known.items() if x is not None)
            with lock:
                least = min(least, math.inf if event.held_out_loss is None else event.held_out_loss)
                notes = [f"member {event.member + 1}/{event.n_members}"] * (event.n_members > 1)
                notes += [losses, *[f"best={least:.5g}"] * (least < math.inf)]
                if event.seconds_left < math.inf:
                    notes.append(f"{max(event.seconds_left, 0):.0f} s left")
                bar.total = event.n_members * event.max_rounds
                bar.set_postfix_str(", ".join(notes), refresh=False)
                bar.update(event.n_rounds - done.get(event.member, 0))
                done[event.member] = event.n_rounds

        yield on_round
        bar.total = bar.n  # early stopping leaves most of the budget unused


def say_choices(model: Model) -> None:
    """Write what the fit chose by itself where the progress bar was, or in a notebook's output."""
    if (choices := choices_of(model)) and sys.stderr is not None:
        stream = sys.stdout if _is_in_notebook() else sys.stderr
        print("Automatic choices:", *choices, sep="\n  ", file=stream)


def _is_in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def _open_bar() -> tqdm:
    if _is_in_notebook():
        return _NotebookBar(desc="gbtrees", unit=" trees", file=io.StringIO(), mininterval=0.25)
    return tqdm(desc="gbtrees", unit=" trees")


class _NotebookBar(tqdm):
    """One output that is rewritten in place, from whichever thread trains.

    Unlike tqdm's widget, it needs no ipywidgets, and a saved notebook shows how the fit ended.
    """

    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        from IPython.display import display

        counts = "{n_fmt}/{total_fmt} trees [{elapsed}{postfix}]" if self.total else "preparing"
        text = self.format_meter(**self.format_dict | {"bar_format": counts, "ncols": None})
        filled = f' value="{self.n}" max="{self.total}"' if self.total else ""
        bar = f'<progress{filled} style="width:240px;vertical-align:middle"></progress>'
        views = {"text/plain": f"gbtrees: {text}", "text/html": f"gbtrees {bar} {escape(text)}"}
        if self._output is None:
            self._output = display(views, raw=True, display_id=True)
        else:
            self._output.update(views, raw=True)
        return True
