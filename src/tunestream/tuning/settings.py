"""Everything that the driver needs to know besides the objective and the space."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunestream.config.units import Budget
from tunestream.errors import InputError, suggest, whole_number
from tunestream.search.fidelity import Fidelity
from tunestream.search.history import Params
from tunestream.search.policies import POLICIES
from tunestream.search.ranking import Ranking
from tunestream.search.sampler import Branch
from tunestream.search.space import Space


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
    ranking: Ranking = field(default_factory=Ranking)
    workers: int = 1
    gpus_per_trial: int | None = None
    """The devices that each worker sees. Default: one."""
    trials_per_pass: int = 1
    """The segments that take turns on each worker. The objective must give way to the others."""
    is_apart: bool = False
    """Whether even a single worker is a process of its own, since it may be lost."""
    timeout: float | None = None
    """The seconds after which a segment is ended."""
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
    fidelity: Fidelity | None = None
    """Default: trials can pause at any of `steps`, and end there."""
    branches: Sequence[Branch] = ()
    """Default: the whole space is one."""
    keep: str = "last"
    """With "best", the driver keeps each trial's best pause."""
    code: str | None = None
    """A hash of the objective's code. Where it has changed, stored trials must score as they did."""
    direction_is_assumed: bool = False
    """The user gave none, so scores that grow worse with training stop the study."""
    epochs: float | None = None
    """Of one full run, for showing progress."""
    checkpoint_limit: int | None = None
    """In bytes. Default: half of the disk's free space when the study began."""

    def __post_init__(self) -> None:
        for name, least in (("steps", 1), ("workers", 1), ("seed", 0)):
            object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        if self.keep not in (choices := ("last", "best")):
            raise InputError(f"keep: got {self.keep!r}. {suggest(str(self.keep), choices)}")
        if len(self.ranking.objectives) > 1 and self.keep == "best":
            raise InputError('With several objectives, no one pause is best. Leave out keep="best".')
        if len(self.ranking.objectives) > 1 and str(self.policy).lower() not in POLICIES:
            raise InputError(f"policy: with several objectives, give one of {', '.join(POLICIES)}.")
        if self.budget.unit == "tokens":
            raise InputError(
                f'budget: got "{self.budget}", but tune() cannot know the tokens of a step.\n'
                'Give full runs ("10x") or a time ("30m").'
            )
        check_runs(self.budget, self.label)
        if self.ray is not None and not (isinstance(self.ray, str) and self.ray):
            raise InputError(f'ray: got {self.ray!r}. Give the address of a cluster, or "local".')

    @property
    def runs_elsewhere(self) -> bool:
        """Whether other processes run the segments, each with its own copy of the objective."""
        return bool(self.workers > 1 or self.ray or self.timeout or self.is_apart)

    @property
    def slots(self) -> int:
        return self.workers * self.trials_per_pass

    @property
    def label(self) -> str:
        return self.budget_label or str(self.budget)


def check_runs(budget: Budget, label: str) -> None:
    if budget.unit == "runs" and budget.amount < 1:
        raise InputError(f'budget: "{label}" is too small for one full run. Give "1x" or more.')


def check_seconds(budget: Budget, left: float, needed: float, run: str, shorter: str) -> None:
    """Refuse a time budget whose `left` seconds can't pay for the `needed` ones of one `run`."""
    if needed >= left:
        enough = math.ceil(budget.amount - left + 1.5 * needed)
        raise InputError(
            f'budget: "{budget}" is too small for {run}. Give "{enough}s" or more, or {shorter}.'
        )


def check_first(space: Space, first: Sequence[Mapping[str, Any]]) -> list[Params]:
    try:
        return [space.check(params) for params in first]
    except InputError as error:
        raise InputError(f"try: {error}") from None
