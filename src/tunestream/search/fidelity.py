"""What an objective declares about the length and the cost of its trials."""

from collections.abc import Callable
from dataclasses import dataclass

from tunestream.search.history import Params

_FIRST_RUNG = 0.04
"""As a share of a full run."""
_FIRST_RUNG_WITHOUT_RESUME = 0.15
"""Before that, scores favour high learning rates and short warm-ups. A paused trial can wait that out."""
_PAUSES = (0.35, 0.5, 0.75)


@dataclass(frozen=True)
class Fidelity:
    rungs: tuple[int, ...]
    """The steps at which trials are compared. The last is one full run."""
    max_steps: int
    """Above a full run, the best trials train on, a run's length at a time."""
    resumable: bool = True
    """If not, a paused trial goes on as its worker's next segment, or else starts again."""
    keeps_best: bool = False
    """A trial counts with its best score so far, so it can win without a full run."""
    stops_early: bool = False
    """The study ends, with budget left, once new trials have long gained nothing."""
    pauses: tuple[int, ...] = ()
    """A trial on its way to a full run is also scored at these steps."""
    cost: Callable[[Params], float] = lambda params: 1.0
    """What one step takes from the budget. It is the same for all trials of a branch."""

    @classmethod
    def of(cls, steps: int, *, resumable: bool = True, keeps_best: bool = False) -> "Fidelity":
        """Three rungs, evenly spaced on a log scale. A single step says too little to rank by."""
        first = max(2 if steps >= 10 else 1, round(_FIRST_RUNG * steps))
        first = first if resumable else max(1, round(_FIRST_RUNG_WITHOUT_RESUME * steps))
        rungs = {first, round((first * steps) ** 0.5), steps}
        pauses = {round(share * steps) for share in _PAUSES if keeps_best} - {0, *rungs}
        return cls(tuple(sorted(rungs)), steps, resumable, keeps_best, pauses=tuple(sorted(pauses)))

    @property
    def steps(self) -> int:
        return self.rungs[-1]
