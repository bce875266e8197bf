"""What a policy sees, and what it answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

Params = dict[str, Any]
State = Literal["paused", "finished", "diverged", "failed"]


@dataclass
class TrialHistory:
    number: int
    params: Params
    state: State = "paused"
    curve: list[tuple[int, float]] = field(default_factory=list)
    """(steps done, value) after each segment. Lower is better here, whatever the study's direction."""
    running_to: int | None = None
    """Where its running segment stops, if it has one."""
    resumable: bool = True
    """False once its checkpoint is gone: to go on, it must first be trained again from step 0."""

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0


@dataclass(frozen=True)
class StepBudget:
    """The budget, in steps."""

    total: float
    left: float
    """What remains once the running segments are paid for."""
    pause_cost: float = 0.0
    """The work of one evaluation and checkpoint."""
    pauses_are_charged: bool = False
    """Whether `pause_cost` comes out of `left`, as it does under a time budget."""
    workers: int = 1


@dataclass(frozen=True)
class Segment:
    """Train a trial from step `start` up to, and not including, `stop`."""

    trial: int
    params: Params
    start: int
    stop: int
