"""What `require` did to a study's outcome, in words."""

from tunestream import wording
from tunestream.search.ranking import Ranking, Requirement
from tunestream.store.trial_result import TrialResult


def unmet(ranking: Ranking, trials: list[TrialResult], default: int | None, best: int | None) -> str:
    """A clause that says that no trial meets the requirements, or that the default breaks one. Or empty."""
    finished = [trial for trial in trials if trial.state == "finished"]
    if ranking.require and finished and best is None:
        rules = wording.listed([wording.printable(str(rule)) for rule in ranking.require])
        nearest = min(finished, key=lambda trial: sorted(ranking.constraints(trial.records).values())[::-1])
        found = _breaches(ranking, nearest)
        return f"no finished trial keeps to {rules}: the nearest, trial {nearest.number}, has {found}"
    for trial in (trial for trial in finished if trial.number == default):
        if broken := _broken(ranking, trial):
            rules = wording.listed([wording.printable(str(rule)) for rule in broken])
            return f"the default breaks {rules}, with {_breaches(ranking, trial)}"
    return ""


def _broken(ranking: Ranking, trial: TrialResult) -> list[Requirement]:
    return [rule for rule in ranking.require if rule.excess(trial.records.get(rule.name)) > 0]


def _breaches(ranking: Ranking, trial: TrialResult) -> str:
    values = {rule.name: trial.records.get(rule.name) for rule in _broken(ranking, trial)}
    return wording.listed(
        [
            wording.printable(f"no {name}" if value is None else f"{name} {wording.setting(value)}")
            for name, value in values.items()
        ]
    )
