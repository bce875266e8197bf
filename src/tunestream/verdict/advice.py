"""What to try next, said only where the study gives evidence for it."""

import math
from collections.abc import Iterator
from itertools import pairwise

from tunestream import wording
from tunestream.config.models import candidate_name
from tunestream.store.records import Conclusion, Gain
from tunestream.store.result import (
    Result,
    TrialResult,
    conclusion_of,
    description_of,
    models_of,
    ranking_of,
    runs_spent,
    scores_of,
)
from tunestream.store.trial_result import CURVE
from tunestream.verdict import importance, tables

_FEW_PROMPTS, _PLENTY_OF_PROMPTS = 20, 2000
_LEAST_CHANGE = 0.01
"""Along one curve, a smaller relative change of the score counts as noise."""
_NEAR_THE_END = 0.45
"""A fall from earlier in the run than this says nothing of how the curve ends."""
_NATURAL_ENDS = {("batch_size", 1), ("lora_rank", 1), ("warmup", 1)}
_SHARES = ("accuracy", "macro_f1", "exact_match", "preference_accuracy")
_PERFECT = {"loss": 0, "bits_per_byte": 0, "perplexity": 1}


def advice_of(result: Result) -> list[str]:
    """The stored advice, or what the curves alone give once a study has ended."""
    if (stored := conclusion_of(result).advice) is not None:
        return stored
    return advise(result, Conclusion()) if result.status == "finished" else []


def advise(
    result: Result, conclusion: Conclusion, prompts: int | None = None, in_validation: Gain | None = None
) -> list[str]:
    """`prompts` counts the validation set's groups, and `in_validation` is best over default on it."""
    if not result.best or not _points(result, result.trials[result.best.trial]):
        return []
    if result.trials[result.best.trial].state == "paused":
        return [
            "Every full run failed, so the best trial is not a full run. Raise the budget.",
            *_failures(result),
        ]
    if len(ranking_of(result).objectives) > 1:  # The rest would speak of the first alone.
        return list(_failures(result))
    stopped = list(_stopped(result))
    room_to_gain = list(_solved(result, conclusion)) or [
        *_edges(result),
        *(list(_overfitting(result, prompts)) or _still_improving(result, prompts)),
    ]
    return [
        *_worse_than_base(result, conclusion),
        *(room_to_gain or _levelled_off(result, prompts) if not stopped else [*stopped, *room_to_gain]),
        *_suspects(result, conclusion),
        *_unfinished_models(result),
        *_small_validation(result, prompts, in_validation),
        *_failures(result),
        *_slow_data(result),
    ]


def _worse_than_base(result: Result, conclusion: Conclusion) -> Iterator[str]:
    if conclusion.gain_over_base and conclusion.gain_over_base.is_harm:
        rival = tables.base_name(result)
        yield (
            f"The trained model is worse than {rival} on the test set. Check with `tunestream inspect` "
            "that the right tokens or labels are trained, that the run is long enough to learn them, and "
            "that the test set is like the training data."
        )


def _stopped(result: Result) -> Iterator[str]:
    if description_of(result) and (unspent := result.get("unspent")):
        yield (
            f"The search stopped with {unspent:.0%} of its budget unspent, since nothing that the rest would "
            "pay for was likely to gain. The same command with a larger budget goes on from here."
        )


def _suspects(result: Result, conclusion: Conclusion) -> Iterator[str]:
    if rows := conclusion.suspect_rows:
        use = "leaves them out" if result.best.params.get("drop_suspects") else "still uses them"
        yield (
            f"{len(rows):,} training rows look wrong, such as row {rows[0].row} of "
            f"{wording.printable(rows[0].source)}, and the winner {use}. The report lists them."
        )
        described = description_of(result)
        is_held_out = described and not described.study.get("validation")
        if is_held_out and conclusion.classes and result.metric == "loss" and use == "still uses them":
            yield (
                "The validation rows come from the same data, and on wrong labels the loss favours an unsure "
                "model. Give checked rows as `validation`, or set `metric: accuracy`, in a new study."
            )


def _solved(result: Result, conclusion: Conclusion) -> Iterator[str]:
    """Where the metric has a best possible value and the winner is there, no other setting can gain."""
    value, base = result.best.value, conclusion.base.validation if conclusion.base else None
    is_solved = result.metric in _SHARES and value == 1
    if (perfect := _PERFECT.get(result.metric)) is not None and base is not None:
        is_solved = 0 <= value - perfect <= _LEAST_CHANGE * min(1, base - perfect)
    if is_solved:
        yield (
            f"The winner's validation {wording.metric_name(result.metric)}, {wording.score(value)}, leaves "
            "nothing to gain. To tell trials apart, give harder examples as `validation`."
        )


def _edges(result: Result) -> Iterator[str]:
    if len(result.trials) < 3:
        return
    found = []
    for name, side in importance.at_edges(result).items():
        entry = importance.winners_space(result)[name]
        choices = entry.get("choices") or [entry["low"], entry["high"]]
        end = choices[0 if side == "low" else -1]
        if (name, end) not in _NATURAL_ENDS:
            value, first, last = map(wording.setting, (result.best.params[name], choices[0], choices[-1]))
            found.append(f"{wording.printable(name)} {value} ({side} end of {first} to {last})")
    if found:
        opening = "A best value lies at the edge of its range"
        yield (
            f"{opening if len(found) == 1 else 'Best values lie at the edge of their ranges'}: "
            f"{wording.listed(found)}. Search further out: with a wider range and a larger budget, "
            "this study goes on and keeps its trials."
        )


def _points(result: Result, trial: TrialResult) -> list[tuple[int, float]]:
    """The trial's curve after step 0, as losses."""
    return [point for point in ranking_of(result).losses(trial.curve) if point[0]]


def _noise(result: Result, value: float, prompts: int | None) -> float:
    """The smallest change that matters. For an accuracy, that is its standard error."""
    value = abs(value)
    if result.metric in _SHARES and prompts and value <= 1:
        return max(math.sqrt(value * (1 - value) / prompts), 1.5 / prompts)
    return _LEAST_CHANGE * value


def _overfitting(result: Result, prompts: int | None) -> Iterator[str]:
    """Any trial counts: the search picks the best ending, so it may pass over the one that peaked highest."""
    described = description_of(result)
    if described.setup.keep == "best" if described else CURVE in result.trials[0].records:
        return
    end = _points(result, result.trials[result.best.trial])[-1][1]
    noise, peaks = _noise(result, end, prompts), []
    for trial in result.trials:
        if trial.state in ("paused", "finished") and (points := _points(result, trial)):
            step, peak = min(points, key=lambda point: point[1])
            if peak < min(end, points[-1][1]) - noise:
                peaks.append((peak, step, trial))
    if peaks:
        _, step, trial = min(peaks, key=lambda found: found[:2])
        yield (
            f"The run overfits: trial {trial.number}'s {wording.metric_name(result.metric)} was best at "
            f"{tables.place(result, step)} ({wording.score(dict(trial.curve)[step])}) and then worsened to "
            f"{wording.score(trial.curve[-1][1])}. Try {_length(result, step)}."
        )


def _still_improving(result: Result, prompts: int | None) -> Iterator[str]:
    trial = result.trials[result.best.trial]
    points = _points(result, trial)
    if len(points) < 2 or trial.cause or conclusion_of(result).final:
        return
    (step, _), (last, end) = points[-2:]
    if step < _NEAR_THE_END * last:
        return
    # A curve falls about evenly in the logarithm of its steps until it levels off.
    slopes = [(v0 - v1) / max(1, math.log2(s1 / s0)) for (s0, v0), (s1, v1) in pairwise(points)]
    base = scores_of(result, "base").validation
    travelled = 0 if base is None else abs(base - result.best.value)
    least = max(_noise(result, end, prompts), 0.02 * travelled, 0.15 * max(slopes))
    if slopes[-1] > least and end <= min(value for _, value in points):
        yield (
            f"The winner's {wording.metric_name(result.metric)} was still "
            f"{'rising' if ranking_of(result).maximizes else 'falling'} at the end, from "
            f"{wording.score(dict(trial.curve)[step])} at {tables.place(result, step)} to "
            f"{wording.score(trial.value)} at {tables.place(result, last)}. A longer run may do better: "
            f"{_longer(result, last)}."
        )


def _levelled_off(result: Result, prompts: int | None) -> Iterator[str]:
    """Advise against more budget if the best score was nearly reached early, and later trials agree."""
    ranking, best = ranking_of(result), result.best.value
    model = candidate_name(result.best.params) if models_of(result) else None
    own = [s for s in result.segments if not model or candidate_name(result.trials[s.trial].params) == model]
    scored = [(done, ranking.gain(best, done.value)) for done in own if done.value is not None]
    noise = _noise(result, best, prompts)
    if result.metric not in _SHARES:  # The metric's zero may be arbitrary, so the trials' spread caps it.
        noise = min(noise, max(0.0, sorted(gap for _, gap in scored)[3 * len(scored) // 4] / 20))
    ended = [(done, gap) for done, gap in scored if done.state == "finished"]
    first = next(index for index, (_, gap) in enumerate(ended) if gap <= noise)
    spent = sum(done.cost for done in result.segments[: result.segments.index(ended[first][0]) + 1])
    # Along the rate alone, finalists that do worse have bracketed the best.
    brackets = description_of(result) and len(importance.searched(result)) == 1 + bool(model)
    agreeing = {done.trial for done, gap in ended[first:] if gap <= noise or brackets}
    if len(agreeing) >= 3 and spent <= 0.6 * result.steps_spent:
        total = runs_spent(result)
        yield (
            "More budget is unlikely to gain anything beyond noise: "
            f"after {total * spent / result.steps_spent:.1f}x "
            f"of the {total:.1f}x spent, the "
            f"{wording.metric_name(result.metric)} was already within {noise:.2g} of the best."
        )


def _longer(result: Result, step: int) -> str:
    described = description_of(result)
    if not described or not (longest := described.setup.longest):
        return f"try {_length(result, 2 * step)}"
    if step < result.steps * longest // described.setup.length:
        return "run the same command with a larger budget"
    return f"try 'search.length.high={wording.length(2 * longest, described.known_epoch)}' in a new study"


def _length(result: Result, steps: int) -> str:
    return f'train.length="{tables.place(result, steps)}"' if description_of(result) else f"steps={steps}"


def _unfinished_models(result: Result) -> Iterator[str]:
    waiting = [
        wording.printable(model.name)
        for model in models_of(result)
        if all(t.state == "paused" for t in result.trials if candidate_name(t.params) == model.name)
    ]
    if waiting:
        yield (
            f"The budget had no full run for {wording.listed(waiting)}, and a short run may mislead. "
            "Run the same command with a larger budget."
        )


def _small_validation(result: Result, prompts: int | None, gain: Gain | None) -> Iterator[str]:
    if prompts is None or len(result.trials) < 2 or prompts >= _PLENTY_OF_PROMPTS:
        return
    is_blurred = gain is not None and not gain.is_real and gain.low != gain.high
    if prompts < _FEW_PROMPTS or is_blurred:
        proof = ": even on it, the winner's lead over the default is within noise" if is_blurred else ""
        described = description_of(result)
        unit, other = (described.setup.unit, "") if described else ("row", ", or `folds`")
        yield (
            f"The validation set, of {wording.counted(prompts, unit)}, is too small to tell trials "
            f"apart{proof}. Give a larger one as `validation`{other}."
        )


def _failures(result: Result) -> Iterator[str]:
    failed = [trial for trial in result.trials if trial.state == "failed"]
    if len(failed) >= 0.1 * len(result.trials):
        yield (
            f"{len(failed):,} of {len(result.trials):,} trials failed, so part of the space went unsearched. "
            f"Trial {failed[0].number}: {wording.printable(wording.error_line(failed[0].cause)[:200])}"
        )


def _slow_data(result: Result) -> Iterator[str]:
    waited = conclusion_of(result).data_wait_share
    if waited > 0.2 and waited * (result.train_seconds or 0) > 10:
        yield f"Training waited for data {waited:.0%} of the time. Copy the slow source to a local disk."
