"""Messages between the driver and its workers, and the interface that every kind of worker implements."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from tunestream import wording
from tunestream.search.history import Params, State
from tunestream.store.checkpoint import Checkpoint

TIMEOUT, DIED = "timeout", "died"
"""The kinds of failure that no exception caused: a segment timed out, or its worker died."""
Stage = Literal["search", "refit", "test"]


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
    timeout: float | None = None
    """The seconds after which its worker is stopped."""
    is_check: bool = False
    """Whether it only repeats work that succeeded before, to test the worker. Nothing of it is stored."""
    stage: Stage = "search"
    """After the search of `tune()`, a finalist may be trained again, and is scored on the test rows."""
    takes_turns: bool = False
    """Whether its worker runs other jobs meanwhile."""


@dataclass(frozen=True)
class Started:
    """The worker is up, and calls the objective now."""

    trial: int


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

    @property
    def gist(self) -> str:
        """The cause in one line."""
        return " ".join((self.cause or "").splitlines()) if self.misuse else wording.error_line(self.cause)


@dataclass(frozen=True)
class Again:
    """The job has ended without an outcome, and must be submitted again."""

    trial: int
    is_damaged: bool = False
    """Whether its checkpoint failed its checksum."""


Event = Started | Stepped | Saved | Outcome | Again
Listener = Callable[[Event], None]
SlotListener = Callable[[str, Event], None]


class Workers(Protocol):
    """Named slots, each with one worker. A job ends in one Outcome or Again."""

    is_inline: bool
    """Whether jobs run in the driver's own thread."""

    @property
    def slots(self) -> list[str]:
        """The slots that can run a job now, or are running one."""

    @property
    def starting(self) -> list[str]:
        """The slots whose workers are still starting."""

    def submit(self, slot: str, job: Job) -> None: ...

    def wait(self, listener: SlotListener, seconds: float) -> None:
        """Pass events to `listener`, waiting up to `seconds` for one. Raises errors that stop the study."""

    def replace(self, slot: str) -> None:
        """Kill the slot's worker, drop its events, and start a new one."""

    def close(self) -> None:
        """Stop immediately, leaving no process running."""
