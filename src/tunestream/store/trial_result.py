"""One trial of a result."""

from dataclasses import dataclass, field
from typing import Any

from tunestream.search.history import Params, State, with_point
from tunestream.store.database import SegmentResult


@dataclass
class TrialResult:
    number: int
    params: Params
    state: State = "paused"
    curve: list[tuple[int, float | None]] = field(default_factory=list)
    """(steps done, value) after each segment. The value is None where it diverged."""
    cause: str | None = None
    records: dict[str, Any] = field(default_factory=dict, repr=False)
    """The latest value of each name given to `trial.record()`."""
    segments: list[SegmentResult] = field(default_factory=list, repr=False)

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    @property
    def value(self) -> float | None:
        return self.curve[-1][1] if self.curve else None

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    def _add(self, segment: SegmentResult) -> None:
        self.state, self.cause = segment.state, segment.cause
        self.segments.append(segment)
        self.records |= segment.records
        if segment.state != "failed":
            self.curve = with_point(self.curve, segment.stop, segment.value)
