"""Progress on stderr: a bar on a terminal, and elsewhere a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tunestream import wording

SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[float], None]]:
    """It yields a function that is told how much more of `total` is done."""
    console, title = Console(stderr=True), wording.printable(title)
    if sys.stderr.isatty() and console.is_interactive:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
        with Progress(
            *columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
        ) as bar:
            task = bar.add_task(title, total=total)
            yield lambda more: bar.advance(task, more)
        return
    done, began = 0.0, time.monotonic()
    printed = began

    def advance(more: float) -> None:
        nonlocal done, printed
        done += more
        if (now := time.monotonic()) - printed >= SECONDS_BETWEEN_LINES:
            printed, share = now, f" {min(1, done / total):.0%}" if total else ""
            print(f"{title}:{share} after {wording.duration(now - began)}", file=sys.stderr, flush=True)

    yield advance
