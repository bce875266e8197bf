"""Progress as plain lines, for logs, pipes and notebooks."""

import math
import sys

from tunestream import wording
from tunestream.store.database import SegmentResult
from tunestream.store.trial_result import CURVE, KEPT_STEP
from tunestream.tuning.events import Progress, Standing

SHORTEST_GAP = 1.0
"""Seconds between the lines of segments that changed nothing, so that a quick objective floods no log."""
LONGEST_GAP = 30.0
"""Seconds after which a running segment gives a sign of life."""


def pace(progress: Progress) -> list[str]:
    parts = []
    if progress.seconds_left is not None and progress.used < 1:
        parts.append(f"{wording.duration(round(progress.seconds_left) or 1)} left")
    if progress.tokens_per_second:
        parts.append(f"{progress.tokens_per_second:,.0f} tokens/s")
    return parts


def closing_line(progress: Progress) -> str:
    trials, time = wording.counted(progress.trials, "trial"), wording.duration(progress.seconds)
    return f"{trials} in {time}, with {progress.used:.0%} of a budget of {progress.budget}."


def _at(progress: Progress, step: int) -> str:
    return f"at {'' if progress.epochs else 'step '}{progress.position(step)}"


def _training(trial: Standing) -> str:
    return "".join(
        f", {wording.metric_name(name)} {wording.setting(value)}" for name, value in trial.training.items()
    )


class PlainLines:
    def __init__(self, metric: str = "value") -> None:
        self._metric = wording.printable(metric)
        self._latest: Progress | None = None
        self._printed_at = -math.inf

    def update(self, progress: Progress) -> None:
        earlier, self._latest = self._latest, progress
        if earlier is None:
            self._printed_at = progress.seconds - SHORTEST_GAP
        gap = progress.seconds - self._printed_at
        if last := progress.last:
            is_best = last.trial == progress.best and last.state == "finished"
            if is_best or gap >= SHORTEST_GAP * 0.999:
                self._print(progress, self._outcome(last, progress, is_best))
        elif gap >= LONGEST_GAP and progress.running:
            where = (f"trial {t.number} {_at(progress, t.step)}{_training(t)}" for t in progress.running)
            self._print(progress, "; ".join(where))

    def _outcome(self, last: SegmentResult, progress: Progress, is_best: bool) -> str:
        text = f"trial {last.trial} {last.state}"
        if progress.steps <= last.start < last.stop:
            name = f"trial {last.trial}{' (the default)' * (last.trial == progress.default)}"
            text = f"{name} trained on to {progress.position(last.stop)}"
        elif last.state != "finished" or last.stop != progress.steps or progress.epochs:
            text += f" {_at(progress, last.stop)}"
        if last.value is not None:
            text += f", {self._metric} {wording.score(last.value)}"
        if last.value is not None and CURVE in last.records and (kept := last.records[KEPT_STEP]) < last.stop:
            text += f" {_at(progress, kept)}"
        if is_best:
            text += ", the best so far"
        varying = {k: v for k, v in (progress.last_params or {}).items() if k not in progress.fixed}
        return f"{text}: {wording.settings(varying)}" if varying else text

    def _print(self, progress: Progress, text: str) -> None:
        self._printed_at = progress.seconds
        status = ", ".join([f"{progress.used:.0%} of {progress.budget}", *pace(progress)])
        print(f"[{status}] {text}", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._latest:
            print(closing_line(self._latest), file=sys.stderr, flush=True)
