"""Who watches a study: the terminal, and the trackers that the user names."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from tunestream.report.lines import PlainLines
from tunestream.report.trackers import TRACKERS, check_trackers, log_result
from tunestream.tuning.events import Observer

__all__ = ["check_trackers", "log_result", "observers_for"]


def observers_for(
    trackers: Sequence[str], out: Path | None, terminal: bool, metric: str = "value"
) -> list[Observer]:
    """With `terminal`, progress goes to stderr: a live view where that can be redrawn, otherwise lines."""
    # Trackers come first, since one may ask the user to log in when it starts.
    observers: list[Observer] = [TRACKERS[name](out, metric) for name in trackers]
    if terminal and _can_redraw():
        from tunestream.report.live import LiveView

        observers.append(LiveView(metric))
    elif terminal:
        observers.append(PlainLines(metric))
    return observers


def _can_redraw() -> bool:
    return bool(sys.stderr) and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
