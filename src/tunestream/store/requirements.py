"""What `require` did to a study's outcome, in words."""

from tunestream import wording
from tunestream.search.ranking import Ranking
from tunestream.store.trial_result import TrialResult


def unmet(ranking: Ranking, trials: list[TrialResult], default: int | None, best: int | None) -> str:
    """A clause that says that no trial meets the requirements, or that the default breaks one. Or empty."""
    shown = [t for t in trials if t.state == "finished" and (best is None or t.number == default)]
    trial = min(shown, key=lambda t: sorted(ranking.constraints(t.records).values())[::-1], default=None)
    broken = [rule for rule in ranking.require if trial and rule.excess(trial.records.get(rule.name)) > 0]
    if not (trial and broken):
        return ""
    values = {rule.name: trial.records.get(rule.name) for rule in broken}
    found = wording.listed(
        [f"no {n}" if v is None else f"{n} {wording.setting(v)}" for n, v in values.items()]
    )
    rules = wording.listed(list(map(str, ranking.require if best is None else broken)))
    return wording.printable(
        f"no finished trial keeps to {rules}: the nearest, trial {trial.number}, has {found}"
        if best is None
        else f"the default breaks {rules}, with {found}"
    )
