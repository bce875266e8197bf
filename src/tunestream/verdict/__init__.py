"""Did tuning help? The scores of base, default and best become intervals, one sentence, and advice."""

import math
from dataclasses import dataclass, field

from tunestream.search.ranking import Ranking
from tunestream.store.records import MODELS, Conclusion, Gain, ModelScores, OtherSeeds, SeedRun
from tunestream.store.result import Result, ranking_of
from tunestream.train.scores import Scores
from tunestream.verdict import advice, importance, sentence, tables
from tunestream.verdict.bootstrap import count_groups, paired_gain, with_seed_noise


@dataclass(frozen=True)
class Confirmation:
    """The winner and the default, trained again with another seed. None stands for a run that diverged."""

    seed: int
    best: Scores | None
    default: Scores | None


@dataclass(frozen=True)
class Evidence:
    """Scores by "base", "default" and "best". A model that diverged has none.

    Where trials train on, there is also "trained_on", the default stopped early or trained as long as the
    winner. If the budget did not get that far, there is "one_run", the winner before it trained on.
    """

    validation: dict[str, Scores]
    test: dict[str, Scores]
    confirmations: list[Confirmation] = field(default_factory=list)
    """Scored on the test set, or on the validation set where there is none."""


def draw_verdict(result: Result, evidence: Evidence, conclusion: Conclusion, seed: int) -> None:
    """Fills in the conclusion's scores, gains, sentence and advice."""
    validation, test, ranking = _sound(evidence.validation), _sound(evidence.test), ranking_of(result)

    def gain(scores: dict[str, Scores], ours: str, rival: str) -> Gain | None:
        if ours not in scores or rival not in scores:
            return None
        if scores[ours] is scores[rival]:
            return Gain(0.0, 0.0, 0.0)
        return paired_gain([(scores[ours], scores[rival])], ranking, seed)

    over_default, in_validation = gain(test, "best", "default"), gain(validation, "best", "default")
    for name in (*MODELS, "trained_on"):
        if name in validation or name in test or result.get(name):  # A longer final run may have diverged.
            setattr(conclusion, name, _scores(validation.get(name), test.get(name)))
    conclusion.gain, conclusion.gain_over_base = over_default, gain(test, "best", "base")
    if "one_run" in test:
        longer, tuned = ("best", "one_run"), ("one_run", "default")
    else:
        rival = "trained_on" if "trained_on" in test else "default"
        longer, tuned = (rival, "default"), ("best", rival)
    # A checkpoint of format 1 may lack the weights from before it trained on.
    if test.get("one_run") is not test.get("best"):
        conclusion.length_gain, conclusion.tuning_gain = gain(test, *longer), gain(test, *tuned)
    # Another model's loss before training says nothing of the default's.
    conclusion.training_gain = None if tables.changes_model(result) else gain(test, "default", "base")
    conclusion.confirm = _confirm(evidence, over_default or in_validation, ranking, seed)
    conclusion.importances = importance.importances(result)
    conclusion.importances_note = importance.importances_note(result, conclusion.importances)
    conclusion.mixture = importance.mixture_effects(result)
    conclusion.outcome, conclusion.verdict = sentence.verdict(result, conclusion)
    groups = count_groups(validation["best"]) if "best" in validation else None
    conclusion.advice = advice.advise(result, conclusion, groups, in_validation)


def _is_sound(scores: Scores | None) -> bool:
    return scores is not None and bool(scores.counts) and math.isfinite(scores.value)


def _sound(scores: dict[str, Scores]) -> dict[str, Scores]:
    return {name: found for name, found in scores.items() if _is_sound(found)}


def _scores(validation: Scores | None, test: Scores | None) -> ModelScores:
    return ModelScores(
        validation=validation.value if validation else None,
        test=test.value if test else None,
        validation_by_source=validation.by_source() if validation else None,
        test_by_source=test.by_source() if test else None,
    )


def _confirm(evidence: Evidence, first: Gain | None, ranking: Ranking, seed: int) -> OtherSeeds | None:
    if not evidence.confirmations:
        return None
    runs, pairs, gains = [], [], []
    for run in evidence.confirmations:
        best, default = (scores if _is_sound(scores) else None for scores in (run.best, run.default))
        ours, theirs = (scores.value if scores else None for scores in (best, default))
        runs.append(found := SeedRun(seed=run.seed, best=ours, default=theirs, gain=None))
        if best and default:
            found.gain = ranking.gain(best.value, default.value)
            pairs.append((best, default))
            gains.append(found.gain)
    mean = None
    if pairs:
        # The study's own seed picked the winner, so it stays out of the mean. It does show the spread.
        spread = [*gains, first.value] if first else gains
        mean = with_seed_noise(paired_gain(pairs, ranking, seed), spread, len(pairs))
    return OtherSeeds(split="test" if evidence.test else "validation", runs=runs, gain=mean)
