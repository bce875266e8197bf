"""The scheduler's inputs and its output."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from tunestream.search.ranking import SortKey

Params = dict[str, Any]
State = Literal["paused", "finished", "diverged", "failed"]
Value = TypeVar("Value")


def with_point(curve: list[tuple[int, Value]], step: int, value: Value) -> list[tuple[int, Value]]:
    """A trial that was trained again from step 0 replaces the points that it had from `step` on."""
    return [*(point for point in curve if point[0] < step), (step, value)]


@dataclass
class TrialHistory:
    number: int
    params: Params
    state: State = "paused"
    curve: list[tuple[int, float]] = field(default_factory=list)
    """(steps done, loss) after each segment. Lower is better."""
    running_to: int | None = None
    """Where its running segment stops, if it has one."""
    resumable: bool = True
    """False once its checkpoint is gone: to go on, it must first be trained again from step 0."""
    stopped: bool = False
    """It finished early, or is not worth training further."""
    breaches: frozenset[int] = frozenset()
    """The steps of its curve at which it broke a limit."""
    constraints: dict[str, float] = field(default_factory=dict)
    """How far its latest records lie beyond each limit."""
    others: dict[int, tuple[float, ...]] = field(default_factory=dict)
    """With several objectives, by step: the losses after the first. NaN stands for one not yet reported."""
    is_fork: bool = False
    """In format 1 the default trained on as a new trial, whose curve begins with the default's."""

    @property
    def step(self) -> int:
        return self.curve[-1][0] if self.curve else 0

    @property
    def key(self) -> SortKey:
        """Behind all others where it has no score."""
        return (self.step in self.breaches, self.curve[-1][1]) if self.curve else (True, math.inf)


def progress_key(trial: TrialHistory) -> tuple[int, SortKey]:
    """A sort key: lower for a trial that is further along, and then for one with a better value."""
    return -trial.step, trial.key


def least_promising(trials: Sequence[TrialHistory]) -> list[int]:
    """The paused trials, least likely to be resumed first."""
    paused = [t for t in trials if t.state == "paused" and t.curve and t.running_to is None]
    return [trial.number for trial in sorted(paused, key=progress_key, reverse=True)]


@dataclass(frozen=True)
class StepBudget:
    """The budget, in steps."""

    total: float
    left: float
    """What remains after the running segments."""
    pause_cost: float = 0.0
    """The cost of one evaluation and checkpoint."""
    pauses_are_charged: bool = False
    """Whether `pause_cost` comes out of `left`, as it does under a time budget."""
    workers: int = 1
    paces: Mapping[int, float] = field(default_factory=dict)
    """Under a time budget, what a step of each paused trial costs, in average steps."""

    @property
    def charged_pause(self) -> float:
        return self.pause_cost if self.pauses_are_charged else 0.0


@dataclass(frozen=True)
class Segment:
    """Train a trial from step `start` up to, and not including, `stop`."""

    trial: int
    params: Params
    start: int
    stop: int


def mark_running(trials: list[TrialHistory], segment: Segment) -> None:
    if segment.trial == len(trials):
        trials.append(TrialHistory(segment.trial, segment.params))
    trial, default = trials[segment.trial], trials[0]
    trial.running_to = segment.stop
    if segment.start and not trial.curve:
        trial.is_fork, trial.state, trial.curve, trial.breaches = (
            True,
            "finished",
            list(default.curve),
            default.breaches,
        )
