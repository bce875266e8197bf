"""What the driver tells those who watch a study."""

from dataclasses import dataclass
from typing import Any, Protocol

from tunestream.search.history import State
from tunestream.store.database import SegmentResult


@dataclass(frozen=True)
class Standing:
    """Where one trial stands."""

    number: int
    params: dict[str, Any]
    """As JSON data."""
    state: State
    step: int
    value: float | None
    """As the objective returned it, at the trial's last pause."""


@dataclass(frozen=True)
class Progress:
    budget: str
    used: float
    """The share of the budget, from 0 to 1."""
    steps: int
    """Of one full run."""
    seconds: float
    seconds_left: float | None
    tokens_per_second: float | None
    trials: int
    best: int | None
    """The number of the best finished trial."""
    leaders: list[Standing]
    """Up to five: those that got furthest, the better first."""
    running: list[Standing]
    last: SegmentResult | None = None
    """Set once for each segment, in the update that follows its end."""
    last_params: dict[str, Any] | None = None


class Observer(Protocol):
    """Updated at the start, after each segment, and about once a second. One that raises is dropped."""

    def update(self, progress: Progress) -> None: ...

    def close(self) -> None: ...
