"""One trial of a result."""

from dataclasses import dataclass, field
from typing import Any

from tunestream.search.history import Params, State, with_point
from tunestream.store.database import SegmentResult

# The records of a trial that may keep an earlier checkpoint. Built-in fine-tuning scores inside segments too.
CURVE, HISTORY, KEPT_STEP = "tunestream.curve", "tunestream.history", "kept_step"
GUARD_RISE = "guard_rise"
"""The record of how far the guard's loss lies above the base model's."""
DIVERGED_LATE = "Diverged after its kept checkpoint."
TRAINING = {"loss": "train_loss", "grad_norm": "grad_norm", "learning_rate": "lr"}
"""The series of a history, and the names of the records that hold their latest values."""


@dataclass
class TrialResult:
    number: int
    params: Params
    state: State = "paused"
    curve: list[tuple[int, float | None]] = field(default_factory=list)
    """(steps done, value) at each evaluation. The value is None where it diverged."""
    cause: str | None = None
    records: dict[str, Any] = field(default_factory=dict, repr=False)
    """The latest value of each name given to `trial.record()`; with `keep="best"`, as of the kept pause."""
    segments: list[SegmentResult] = field(default_factory=list, repr=False)

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    @property
    def value(self) -> float | None:
        """What it counts with: its last value, or that of its kept checkpoint."""
        return next((segment.value for segment in reversed(self.segments) if segment.state != "failed"), None)

    @property
    def history(self) -> list[dict[str, float]]:
        """In fine-tuning: the training loss, gradient norm and learning rate along the run."""
        return list(self.records.get(HISTORY, ()))

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def _add(self, segment: SegmentResult, *, keeps_best: bool = False) -> None:
        self.state, self.cause = segment.state, segment.cause
        self.segments.append(segment)
        if not keeps_best:
            self.records |= segment.records
        elif segment.records[CURVE] == [[segment.records[KEPT_STEP], segment.value]]:
            self.records = {name: value for done in self.segments for name, value in done.records.items()}
        else:
            self.records[CURVE] = segment.records[CURVE]
        for step, value in segment.records.get(CURVE, ()):
            self.curve = with_point(self.curve, step, value)
        if segment.state == "diverged" or (segment.state != "failed" and CURVE not in segment.records):
            self.curve = with_point(self.curve, segment.stop, segment.value)


def series_of(point: dict[str, float]) -> list[str]:
    """The names in a point of a history, but for those of its place."""
    return [name for name in point if name not in ("step", "epochs", "tokens")]


def kept_step(trial: TrialResult) -> int:
    return int(trial.records.get(KEPT_STEP, trial.step) if CURVE in trial.records else trial.step)


def search_curve(trial: TrialResult) -> list[tuple[int, float | None]]:
    """As the scheduler saw it: the value that each segment ended with."""
    curve: list[tuple[int, float | None]] = []
    for segment in trial.segments:
        curve = curve if segment.state == "failed" else with_point(curve, segment.stop, segment.value)
    return curve
