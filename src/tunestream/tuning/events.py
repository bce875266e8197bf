"""What the driver tells those who watch a study."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from tunestream import wording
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
    training: dict[str, float] = field(default_factory=dict)
    """In fine-tuning, its latest training loss, gradient norm and learning rate."""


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
    default: int | None = None
    """Its number, if there is one."""
    fixed: Collection[str] = ()
    """The parameters that have one value in all trials."""
    epochs: float | None = None
    """Of one full run, where known."""

    def position(self, step: int) -> str:
        return wording.epochs(self.epochs * step / self.steps) if self.epochs else f"{step}/{self.steps}"


class Observer(Protocol):
    """Updated at the start, after each segment, and about once a second. One that raises is dropped."""

    def update(self, progress: Progress) -> None: ...

    def close(self) -> None: ...


Watch = Callable[[str], list[Observer]]
"""Makes the observers of one search, given its metric's name."""
