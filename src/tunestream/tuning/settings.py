"""Everything that the driver needs to know besides the objective and the space."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from tunestream.config.units import Budget
from tunestream.errors import InputError, suggest


@dataclass(frozen=True)
class Settings:
    steps: int
    budget: Budget
    """In runs or in seconds. Seconds count against `StudyFolder.seconds`, so earlier commands count too."""
    budget_label: str | None = None
    """The budget as the user gave it, where that was in tokens."""
    reserve_seconds: float = 0.0
    """Of a time budget, what the caller needs after the search."""
    seed: int = 0
    direction: str = "minimize"
    workers: int = 1
    ray: str | None = None
    files: Sequence[Path] = ()
    """For Ray's nodes, besides those that the objective names in its `files()`."""
    policy: Any = "auto"
    first: Sequence[Mapping[str, Any]] = ()
    start_from: str | os.PathLike[str] | None = None
    pause_cost: float = 0.0
    """One evaluation and checkpoint, in steps. Under a time budget it serves until they have been timed."""
    step_seconds: float | None = None
    """Under a time budget, a guess that serves until a segment has been timed."""
    checkpoint_limit: int | None = None
    """In bytes. Default: half of the disk's free space when the study began."""
    admits: Callable[[dict[str, Any]], bool] | None = None
    """Judges a segment's records. Only a trial that it admits at its end can be the best."""

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("workers", 1), ("seed", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
                raise InputError(f"{name}: got {value!r}. Give a whole number, {least} or more.")
            object.__setattr__(self, name, int(value))
        if self.direction not in (directions := ("minimize", "maximize")):
            raise InputError(f"direction: got {self.direction!r}. {suggest(str(self.direction), directions)}")
        if self.budget.unit == "tokens":
            raise InputError(
                f'budget: got "{self.budget}", but tune() cannot know the tokens of a step.\n'
                'Give full runs ("10x") or a time ("30m").'
            )
        if self.budget.unit == "runs" and self.budget.amount < 1:
            raise InputError(f'budget: "{self.label}" is too small for one full run. Give "1x" or more.')
        if self.ray is not None and not (isinstance(self.ray, str) and self.ray):
            raise InputError(f'ray: got {self.ray!r}. Give the address of a cluster, or "local".')

    @property
    def label(self) -> str:
        return self.budget_label or str(self.budget)

    @property
    def sign(self) -> int:
        """Policies minimise `sign * value`."""
        return -1 if self.direction == "maximize" else 1
