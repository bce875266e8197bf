"""Did tuning help? The scores of base, default and best become intervals, one sentence, and advice."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from tunestream.report import advice, importance, sentence
from tunestream.report.bootstrap import Gain, count_groups, paired_gain, with_seed_noise
from tunestream.store.result import Result
from tunestream.train.scores import Scores


@dataclass(frozen=True)
class Confirmation:
    """The winner and the default, trained again with another seed. None stands for a run that diverged."""

    seed: int
    best: Scores | None
    default: Scores | None


@dataclass(frozen=True)
class Evidence:
    """Scores by "base", "default" and "best". A model that diverged has none."""

    validation: dict[str, Scores]
    test: dict[str, Scores]
    confirmations: list[Confirmation] = field(default_factory=list)
    """Scored on the test set, or on the validation set where there is none."""


def draw_verdict(result: Result, evidence: Evidence, seed: int) -> dict[str, Any]:
    """The sections that conclude result.json."""
    validation, test = _sound(evidence.validation), _sound(evidence.test)
    maximize = result.direction == "maximize"

    def gain(scores: dict[str, Scores], rival: str) -> Gain | None:
        if "best" not in scores or rival not in scores:
            return None
        if scores["best"] is scores[rival]:
            return Gain(0.0, 0.0, 0.0)
        return paired_gain([(scores["best"], scores[rival])], maximize=maximize, seed=seed)

    over_default, over_base, in_validation = (
        gain(test, "default"),
        gain(test, "base"),
        gain(validation, "default"),
    )
    sections: dict[str, Any] = {
        name: _scores(validation.get(name), test.get(name))
        for name in ("base", "default", "best")
        if name in validation or name in test or result[name]  # A longer final run may have diverged.
    }
    sections |= {
        "gain": over_default and asdict(over_default),
        "gain_over_base": over_base and asdict(over_base),
        "confirm": _confirm(evidence, over_default or in_validation, maximize, seed),
        "importances": importance.importances(result),
        "mixture": importance.mixture_effects(result),
    }
    sections["outcome"], sections["verdict"] = sentence.verdict(result, sections)
    groups = count_groups(validation["best"]) if "best" in validation else None
    sections["advice"] = advice.advise(result, sections, groups, in_validation)
    return sections


def _is_sound(scores: Scores | None) -> bool:
    return scores is not None and bool(scores.counts) and math.isfinite(scores.value)


def _sound(scores: dict[str, Scores]) -> dict[str, Scores]:
    return {name: found for name, found in scores.items() if _is_sound(found)}


def _scores(validation: Scores | None, test: Scores | None) -> dict[str, Any]:
    return {
        "validation": validation and validation.value,
        "test": test and test.value,
        "validation_by_source": validation and validation.by_source(),
        "test_by_source": test and test.by_source(),
    }


def _confirm(evidence: Evidence, first: Gain | None, maximize: bool, seed: int) -> dict[str, Any] | None:
    if not evidence.confirmations:
        return None
    runs, pairs, gains = [], [], []
    for run in evidence.confirmations:
        best, default = (scores if _is_sound(scores) else None for scores in (run.best, run.default))
        values = {"best": best and best.value, "default": default and default.value, "gain": None}
        if best and default:
            pairs.append((best, default))
            gains.append(best.value - default.value if maximize else default.value - best.value)
            values["gain"] = gains[-1]
        runs.append({"seed": run.seed, **values})
    mean = None
    if pairs:
        # The study's own seed picked the winner, so it stays out of the mean. It does show the spread.
        spread = [*gains, first.value] if first else gains
        mean = with_seed_noise(paired_gain(pairs, maximize=maximize, seed=seed), spread, len(pairs))
    return {"split": "test" if evidence.test else "validation", "runs": runs, "gain": mean and asdict(mean)}
