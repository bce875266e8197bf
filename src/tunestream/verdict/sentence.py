"""The verdict in one plain sentence, and in one word for programs."""

from tunestream import wording
from tunestream.config.models import candidate_name
from tunestream.store.records import Conclusion, Gain, ModelScores, OtherSeeds, VerdictOutcome
from tunestream.store.result import (
    Result,
    conclusion_of,
    models_of,
    ranking_of,
    stored_params,
    unmet_requirement,
)
from tunestream.verdict import tables

Verdict = tuple[VerdictOutcome, str]
_NOTHING = Gain(0.0, 0.0, 0.0)


def verdict_of(result: Result) -> Verdict:
    """The stored verdict, or what can be said without one: of a running study, or one made by tune()."""
    if (conclusion := conclusion_of(result)).verdict:
        return conclusion.outcome, conclusion.verdict
    lead = {"running": "The study is still running", "interrupted": "The study was interrupted"}
    best, default, metric = result.best, result.default, wording.metric_name(result.metric)
    unmet, among = unmet_requirement(result), ""
    if require := ranking_of(result).require:
        among = f" keeping to {wording.printable(wording.listed([str(rule) for rule in require]))}"
    if unmet and not best:
        text = f"there is no best, since {unmet}"
    elif not best:
        text = "no trial has finished" if result.status in lead else "no trial finished, so there is no best"
    elif default and default.trial == best.trial:
        text = f"no trial{among} {'has beaten' if result.status in lead else 'beat'} the default, "
        text += f"with {metric} {wording.score(best.value)}"
    else:
        text = f"trial {best.trial} is the best of {len(result.trials):,}{among and f' among those{among}'}, "
        text += f"with {metric} {wording.score(best.value)}"
        if default and default.value is not None:
            text += f" against {wording.score(default.value)} for the default"
        text += unmet and f"; but {unmet}"
    text = f"{lead[result.status]}: {text}" if result.status in lead else text[0].upper() + text[1:]
    return "untested" if best else "none", f"{text}."


def choice_of_model(result: Result) -> str:
    """Empty unless the study has several base models, and a best trial."""
    if not (models := models_of(result)) or not result.best:
        return ""
    winner, first = (
        wording.printable(str(candidate_name(result[name].params))) for name in ("best", "default")
    )
    verb = "is the best of" if conclusion_of(result).verdict else "leads"
    text = f"{winner} {verb} the {len(models)} {'models' if 'model' in result.best.params else 'methods'}."
    return text if winner == first else f"{text} The default is that of {first}, the first in the list."


def _has_default_settings(result: Result) -> bool:
    params = stored_params(result)
    return bool(result.default) and params[result.default.trial] == params[result.best.trial]


def verdict(result: Result, conclusion: Conclusion) -> Verdict:
    outcome, text = _on_the_metric(result, conclusion)
    text, over_base, guard = text.removesuffix("."), conclusion.gain_over_base, conclusion.guard
    if outcome in ("real", "noise", "unconfirmed", "worse"):
        text += _breakdown(result, conclusion)
        if over_base and over_base.value < 0:
            text += _over_base(result, conclusion, wording.metric_name(result.metric), "but the winner")
    if guard and guard.default is not None and (rise := guard.default - guard.base) > guard.tolerance:
        broke = f"its loss there rose by {wording.score(rise, 2)}, past {guard.tolerance:g}"
        text += f"; but the default broke the guard ({broke})" * (outcome != "default")
    if result.best and (unmet := unmet_requirement(result)):
        text += f"; but {unmet}"
    return outcome, f"{text}."


def _on_the_metric(result: Result, conclusion: Conclusion) -> Verdict:
    best, default = conclusion.best or ModelScores(), conclusion.default or ModelScores()
    metric = wording.metric_name(result.metric)
    if not result.best:
        return "none", "No trial finished within the study's limits, so there is no winner."
    if best.validation is None:
        return "none", "The winner diverged when it was trained again, so its recipe can't be trusted."
    is_default = _has_default_settings(result)
    if is_default and best == default:
        opening = (
            "Nothing was tuned, since only the default configuration was trained"
            if len(result.trials) == 1
            else f"Tuning did not help: the default was the best of {len(result.trials):,} trials"
            + (" among those that kept to the guard" if conclusion.guard else "")
            + (
                " among those that kept to `require`"
                if result.get("require") and not conclusion.guard
                else ""
            )
        )
        return "default", f"{opening}{_over_base(result, conclusion, metric, 'it')}."
    if default.validation is None:
        return _without_default(result, conclusion, metric)
    if conclusion.gain is None:
        scores = f"{wording.score(best.validation)} against {wording.score(default.validation)}"
        return "untested", (
            f"With no test scores, the gain can't be told from noise: the winner's {metric} is {scores} "
            "for the default, but on the validation set, which chose it."
        )
    gain, cause = conclusion.gain, "tuning" if conclusion.length_gain == _NOTHING else "the study"
    if tables.changes_model(result):
        cause = cause.replace("tuning", "another model and tuning")
    outcome, text = _over_default(gain, metric, "training longer" if is_default else cause)
    if conclusion.confirm and outcome != "worse":
        return _with_other_seeds(gain, outcome, text, metric, conclusion.confirm)
    return outcome, f"{text}."


def _breakdown(result: Result, conclusion: Conclusion) -> str:
    """The gains from the length, the settings and training at all, where the opening doesn't give them."""

    def amount(gain: Gain) -> str:
        bounds = f" ({wording.score(gain.low, 2)} to {wording.score(gain.high, 2)})" * (gain.low is not None)
        return f"{wording.score(gain.value, 2)}{bounds}"

    length, tuning, training = conclusion.length_gain, conclusion.tuning_gain, conclusion.training_gain
    text = ""
    if _has_default_settings(result):
        text = "; no other settings " + ("were tried" if len(result.trials) == 1 else "did better")
    elif length and tuning and length != _NOTHING:
        doubt = "" if tuning.is_real or tuning.is_harm else ", which is within noise"
        text = f"; {amount(length)} of the gain is from training longer"
        text += f", and {amount(tuning)} from the {tables.tuned(result, conclusion)}{doubt}"
    return text + (f"; training at all gained {amount(training)}" if training else "")


def interval(gain: Gain) -> str:
    if gain.low is None:
        return "too few different examples for an interval"
    return f"95% interval {wording.score(gain.low, 2)} to {wording.score(gain.high, 2)}"


def _comparison(gain: Gain, metric: str, subject: str, rival: str) -> str:
    if gain.value == 0:
        return f"{subject} equals {rival} in test {metric} ({interval(gain)})"
    size = f"{wording.score(abs(gain.value), 2)} in test {metric}"
    if gain.value > 0:
        return f"{subject} beats {rival} by {size} ({interval(gain)})"
    behind = Gain(-gain.value, gain.high and -gain.high, gain.low and -gain.low)
    return f"{subject} trails {rival} by {size} ({interval(behind)})"


def _over_default(gain: Gain, metric: str, cause: str) -> Verdict:
    comparison = _comparison(gain, metric, "the winner", "the default")
    if gain.is_real:
        return "real", f"The gain from {cause} is real: {comparison}"
    if gain.is_harm:
        return "worse", f"{cause.capitalize()} did not help: {comparison}, which is more than noise"
    return "noise", f"The {'gain' if gain.value > 0 else 'difference'} is within noise: {comparison}"


def _over_base(result: Result, conclusion: Conclusion, metric: str, subject: str) -> str:
    if conclusion.gain_over_base is None:
        return ""
    gain = conclusion.gain_over_base
    doubt = "" if gain.is_real or gain.is_harm else ", which is within noise"
    return f"; {_comparison(gain, metric, subject, tables.base_name(result))}{doubt}"


def _without_default(result: Result, conclusion: Conclusion, metric: str) -> Verdict:
    opening = "There is no default to compare with"
    if result.default:
        fate = "failed" if result.trials[result.default.trial].state == "failed" else "diverged"
        opening = f"The default configuration {fate}, so there is no gain over it to measure"
    return "untested", f"{opening}{_over_base(result, conclusion, metric, 'the winner')}."


def _with_other_seeds(
    gain: Gain, outcome: VerdictOutcome, text: str, metric: str, confirm: OtherSeeds
) -> Verdict:
    runs, first = confirm.runs, _comparison(gain, metric, "the winner", "the default")
    seeds = wording.counted(len(runs), "other seed")
    if lost := sum(run.best is None for run in runs):
        return "unconfirmed", f"The recipe is not reliable: {first}, but it diverged with {lost} of {seeds}."
    if confirm.gain is None:
        return outcome, f"{text}, and with {seeds} only the default diverged."
    again = confirm.gain
    repeat = f"{wording.score(again.value, 2)} ({interval(again)})"
    if again.is_real and gain.is_real:
        return "real", f"{text}, and with {seeds} by {repeat}."
    if again.is_real:
        return "noise", f"{text}, though with {seeds} its recipe wins by {repeat}."
    if gain.is_real:
        return (
            "unconfirmed",
            f"The gain may be a lucky seed's: {first}, but with {seeds} the gain is {repeat}.",
        )
    return outcome, f"{text}, and with {seeds} the gain is {repeat}."
