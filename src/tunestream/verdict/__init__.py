"""Did tuning help? The scores of base, default and best become intervals, one sentence, and advice."""

import math
from dataclasses import dataclass, field

from tunestream.search.ranking import Ranking
from tunestream.store.records import MODELS, Conclusion, Gain, ModelScores, OtherSeeds, SeedRun
from tunestream.store.result import Result, ranking_of
from tunestream.train.scores import Scores
from tunestream.verdict import advice, importance, sentence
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

    "own_default" is the default of the winner's base model after one run, and "trained_on" at its best length.
    """

    validation: dict[str, Scores]
    test: dict[str, Scores]
    confirmations: list[Confirmation] = field(default_factory=list)
    """Scored on the test set, or on the validation set where there is none."""
    has_one_length: bool = True


def draw_verdict(result: Result, evidence: Evidence, conclusion: Conclusion, seed: int) -> None:
    """Fills in the conclusion's scores, gains, sentence and advice."""
    validation, test, ranking = _sound(evidence.validation), _sound(evidence.test), ranking_of(result)

    def gain(scores: dict[str, Scores], *pairs: tuple[str, str]) -> Gain | None:
        """The sum, over the pairs, of the first's gain over the second."""
        if not all(name in scores for pair in pairs for name in pair):
            return None
        if not (differing := [(scores[a], scores[b]) for a, b in pairs if scores[a] is not scores[b]]):
            return Gain(0.0, 0.0, 0.0)
        mean, count = paired_gain(differing, ranking, seed), len(differing)
        return Gain(mean.value * count, mean.low and mean.low * count, mean.high and mean.high * count)

    over_default, in_validation = (gain(scores, ("best", "default")) for scores in (test, validation))
    for name in MODELS:
        if name in validation or name in test or result[name]:  # A longer final run may have diverged.
            setattr(conclusion, name, _scores(validation.get(name), test.get(name)))
    conclusion.gain, conclusion.gain_over_base = over_default, gain(test, ("best", "base"))
    conclusion.training_gain = gain(test, ("own_default" if "own_default" in test else "default", "base"))
    if evidence.has_one_length:
        conclusion.length_gain, conclusion.tuning_gain = gain(test, ("default", "default")), over_default
    else:
        conclusion.trained_on = _scores(validation.get("trained_on"), test.get("trained_on"))
        conclusion.length_gain = gain(test, ("trained_on", "own_default"))
        conclusion.tuning_gain = gain(test, ("best", "trained_on"), ("own_default", "default"))
    conclusion.confirm = _confirm(evidence, over_default or in_validation, ranking, seed)
    conclusion.importances = importance.importances(result)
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
