"""Experiment trackers. Each is an extra, imported when a study starts, and none can fail the study."""

import logging
from collections.abc import Sequence
from contextlib import closing
from importlib.util import find_spec

from tunestream.errors import InputError, suggest
from tunestream.report.trackers.mlflow import MLflow
from tunestream.report.trackers.tensorboard import TensorBoard
from tunestream.report.trackers.tracker import Tracker
from tunestream.report.trackers.wandb import WeightsAndBiases
from tunestream.store.result import Result
from tunestream.urls import redact

logger = logging.getLogger(__name__)

TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WeightsAndBiases}
"""By the name of the extra, which is also the name of the library's module."""


def check_trackers(trackers: Sequence[str] | str | None) -> list[str]:
    """Each name once. An unknown one, or one whose library is missing, is refused without an import."""
    names = list(dict.fromkeys([trackers] if isinstance(trackers, str) else trackers or ()))
    for name in names:
        if name not in TRACKERS:
            raise InputError(f'trackers: there is no tracker "{name}". {suggest(str(name), TRACKERS)}')
        spec = find_spec(name)
        # A folder of logs named after the library would pass for a package, but has no origin.
        if spec is None or spec.origin is None:
            raise InputError(
                f"trackers: {name} is not installed.\n"
                f"Install tunestream with its [{name}] extra, or run: pip install {name}"
            )
    return names


def log_result(trackers: Sequence[str], result: Result) -> None:
    for name in trackers:
        try:
            with closing(TRACKERS[name](result.path, result.metric or "value")) as tracker:
                tracker.log_result(result)
        except Exception as error:
            cause = redact(f"{type(error).__name__}: {error}")
            logger.warning("The final scores were not logged to %s: %s", name, cause)
