"""Who watches a study: the terminal, and the trackers that the user names."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path

from tunestream.errors import InputError, suggest
from tunestream.report.lines import PlainLines
from tunestream.report.trackers.mlflow import MLflow
from tunestream.report.trackers.tensorboard import TensorBoard
from tunestream.report.trackers.tracker import Tracker
from tunestream.report.trackers.wandb import WeightsAndBiases
from tunestream.store.result import Result
from tunestream.tuning.events import Observer
from tunestream.urls import redact

TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WeightsAndBiases}
"""By the name of the extra, which is also the name of the library's module."""


def check_trackers(trackers: Sequence[str] | str | None) -> list[str]:
    """Each name once. An unknown one, or one whose library is missing, is refused without an import."""
    names = list(dict.fromkeys([trackers] if isinstance(trackers, str) else trackers or ()))
    for name in names:
        if name not in TRACKERS:
            raise InputError(f'trackers: there is no tracker "{name}". {suggest(str(name), TRACKERS)}')
        # A folder of logs named after the library would pass for a package, but has no origin.
        if not getattr(find_spec(name), "origin", None):
            raise InputError(
                f"trackers: {name} is not installed. Install tunestream with its [{name}] extra."
            )
    return names


def observers_for(
    trackers: Sequence[str], out: Path | None, terminal: bool, metric: str = "value"
) -> list[Observer]:
    """With `terminal`, progress goes to stderr: a live view where that can be redrawn, otherwise lines."""
    # Trackers come first, since one may ask the user to log in when it starts.
    observers: list[Observer] = [TRACKERS[name](out, metric) for name in trackers]
    if terminal and sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from tunestream.report.live import LiveView

        return [*observers, LiveView(metric)]
    return [*observers, PlainLines(metric)] if terminal else observers


def log_result(trackers: Sequence[str], result: Result) -> None:
    for name in trackers:
        try:
            with closing(TRACKERS[name](result.path, result.metric or "value")) as tracker:
                tracker.log_result(result)
        except Exception as error:
            cause = redact(f"{type(error).__name__}: {error}")
            logging.getLogger("tunestream").warning(f"The final scores were not logged to {name}: {cause}")
