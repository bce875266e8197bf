"""Messages between the driver and its workers, and the interface that every kind of worker implements."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from tunestream.search.history import Params, State
from tunestream.store.checkpoint import Checkpoint


@dataclass(frozen=True)
class Job:
    """Train a trial from its checkpoint, or else from step 0, up to `stop`."""

    trial: int
    params: Params
    seed: int
    stop: int
    total_steps: int
    checkpoint: Checkpoint | None = None
    plain: bool = False
    folder: Path | None = None
    """Where the worker writes checkpoints. Without one it sends their bytes."""
    seconds: float | None = None
    """Under a time budget, when the loop must end, counted from the job's start."""


@dataclass(frozen=True)
class Stepped:
    trial: int
    step: int
    records: dict[str, Any]
    """The single values that it has recorded so far."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint from inside a segment."""

    trial: int
    checkpoint: Checkpoint
    counters: dict[str, float]


@dataclass(frozen=True)
class Outcome:
    trial: int
    state: State
    step: int
    """The steps done."""
    value: float | None = None
    checkpoint: Checkpoint | None = None
    records: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    loop_seconds: float = 0.0
    fastest_step: float = 0.0
    cause: str | None = None
    kind: str | None = None
    """Equal for failures that are alike: the exception's class and the line that raised it."""
    misuse: bool = False


@dataclass(frozen=True)
class Damaged:
    """The job's checkpoint failed its checksum, and the objective was not called."""

    trial: int


@dataclass(frozen=True)
class Lost:
    """The job's worker died."""

    trial: int
    cause: str


Event = Stepped | Saved | Outcome | Damaged | Lost
Listener = Callable[[Event], None]


class Workers(Protocol):
    """Each job ends in one Outcome, Damaged or Lost."""

    @property
    def capacity(self) -> int:
        """How many jobs can currently run at once. At least 1."""

    def submit(self, job: Job) -> None: ...

    def wait(self, listener: Listener, seconds: float) -> None:
        """Pass events to `listener`, waiting up to `seconds` for one. Raises errors that stop the study."""

    def close(self) -> None:
        """Stop immediately, leaving no process running."""
