"""Whether a trial that breaks a requirement early is lost: a latency stays, but an accuracy grows."""

from collections.abc import Sequence

from tunestream.search.history import TrialHistory
from tunestream.search.ranking import BEHIND_ALL


class EarlyBreaches:
    """They count once a paused trial has kept to the requirements, and until one recovers from a breach."""

    def __init__(self, trials: Sequence[TrialHistory]) -> None:
        self._trials = trials
        self._losses: dict[int, dict[int, float]] = {}
        """Of the pauses that were in breach, by trial and step."""
        self._one_kept = self._one_recovered = False

    def note(self, trial: TrialHistory) -> None:
        """After a segment, whose value is the last of the curve. It rewrites the curves."""
        counted, (stop, last) = self._count, trial.curve[-1]
        losses = self._losses.setdefault(trial.number, {})
        losses.pop(stop, None)
        if last < BEHIND_ALL / 2:
            self._one_kept |= trial.state == "paused"
            self._one_recovered |= bool(losses)
        elif trial.state == "paused":
            losses[stop] = last - BEHIND_ALL
        for each in [trial] if counted == self._count else self._trials:
            early, behind = self._losses.get(each.number, {}), BEHIND_ALL * self._count
            each.curve = [(step, early[step] + behind if step in early else key) for step, key in each.curve]

    @property
    def _count(self) -> bool:
        return self._one_kept and not self._one_recovered
