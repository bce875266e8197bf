"""Whether a trial that breaks a requirement early is lost: a latency stays, but an accuracy grows."""

from collections.abc import Sequence

from tunestream.search.history import TrialHistory


class EarlyBreaches:
    """They count once a paused trial has kept to the requirements, and until one recovers from a breach."""

    def __init__(self, trials: Sequence[TrialHistory]) -> None:
        self._trials = trials
        self._pauses: dict[int, set[int]] = {}
        """The steps of each trial's pauses that were in breach."""
        self._one_kept = self._one_recovered = False

    def note(self, trial: TrialHistory) -> None:
        """After a segment, whose value is the last of the curve. It rewrites the trials' `breaches`."""
        counted, pauses = self._count, self._pauses.setdefault(trial.number, set())
        pauses.discard(trial.step)
        if trial.step not in trial.breaches:
            self._one_kept |= trial.state == "paused"
            self._one_recovered |= bool(pauses)
        elif trial.state == "paused":
            pauses.add(trial.step)
        for each in [trial] if counted == self._count else self._trials:
            early = self._pauses.get(each.number, set())
            each.breaches = each.breaches | early if self._count else each.breaches - early

    @property
    def _count(self) -> bool:
        return self._one_kept and not self._one_recovered
