"""The progress bar of a verbose fit."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gbtrees.training.record import Round


@contextmanager
def progress_bar(verbose: int) -> Iterator[Callable[[Round], None] | None]:
    """An `on_round` hook that counts the trees of all bag members, or None if not `verbose`."""
    if not verbose:
        yield None
        return
    from tqdm.auto import tqdm

    lock = threading.Lock()
    done: dict[int, int] = {}
    with tqdm(desc="gbtrees", unit=" trees") as bar:

        def on_round(event: Round) -> None:
            losses = f"train={event.training_loss:.5g}"
            if event.held_out_loss is not None:
                losses += f", validation={event.held_out_loss:.5g}"
            with lock:
                bar.total = event.n_members * event.max_rounds
                bar.set_postfix_str(losses, refresh=False)
                bar.update(event.n_rounds - done.get(event.member, 0))
                done[event.member] = event.n_rounds

        yield on_round
        bar.total = bar.n  # early stopping leaves most of the budget unused
