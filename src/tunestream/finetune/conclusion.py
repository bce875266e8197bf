"""After the search: score the finalists on the test set, draw the verdict, write best/."""

import logging
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tunestream.errors import TunestreamError
from tunestream.finetune import description
from tunestream.finetune.best_model import export_best
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.finetune.finalists import Finalist, Repeats
from tunestream.finetune.plan import final_length
from tunestream.finetune.preparation import Prepared
from tunestream.finetune.samples import Samples
from tunestream.report.verdict import Confirmation, Evidence, draw_verdict
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Conclusion, FinalRuns, GuardLosses
from tunestream.store.result import Result
from tunestream.train.scores import Scores

logger = logging.getLogger("tunestream")


@dataclass(frozen=True)
class _Evaluation:
    validation: Scores
    test: Scores | None
    answers: list[str | None]
    guard: float | None


def conclude(prepared: Prepared, folder: StudyFolder, untrained: Assessment, *, progress: bool) -> None:
    context, result, began = prepared.context, folder.result(), time.monotonic()
    study, length = context.study, final_length(context.study, context.sizes) or prepared.plan.length
    if result.best is None:
        raise TunestreamError(_why_no_winner(context, result, untrained))
    entries = {name: result[name] for name in ("default", "best") if result[name].value is not None}
    finalists = {name: Finalist(folder, e.trial, e.params, study.seed) for name, e in entries.items()}
    with Repeats(context, folder, untrained, progress) as repeats:
        if length != prepared.plan.length:
            finalists = _at_length(
                repeats, {name: result[name] for name in _trainable(result)}, length, study.seed
            )
        logger.info("Scoring the base model, the default and the best for the verdict.")
        samples = Samples(context)
        evaluated = {"base": _evaluate(context, None, untrained, samples)}
        for name, finalist in finalists.items():
            same = name == "best" and finalist == finalists.get("default")
            evaluated[name] = (
                evaluated["default"] if same else _evaluate(context, finalist, finalist.assessment, samples)
            )
        evidence = Evidence(
            validation={name: evaluation.validation for name, evaluation in evaluated.items()},
            test={name: evaluation.test for name, evaluation in evaluated.items() if evaluation.test},
            confirmations=[
                _confirm(context, repeats, result, length, (study.seed + offset) % 2**32)
                for offset in range(1, study.confirm + 1)
            ],
        )
        conclusion = Conclusion(
            samples=samples.side_by_side({name: found.answers for name, found in evaluated.items()}),
            sources=description.sources(prepared, result.best.params, length),
            data_wait_share=(result.wait_seconds or 0) / (result.train_seconds or 1),
            repeat_tokens=repeats.tokens,
        )
        if study.guard:
            losses: dict[str, Any] = {name: found.guard for name, found in evaluated.items()}
            conclusion.guard = GuardLosses(tolerance=study.guard.tolerance, **losses)
            _warn_if_guard_broke(conclusion.guard)
        if length != prepared.plan.length:
            conclusion.final = FinalRuns(length=length, **{name: e.value for name, e in entries.items()})
        with folder.database.transaction():
            folder.facts.conclusion = conclusion
            draw_verdict(folder.result(), evidence, conclusion, study.seed)
            folder.facts.conclusion = conclusion
        export_best(context, finalists["best"], length, folder)
        repeats.drop_unused()
    conclusion.verdict_seconds = time.monotonic() - began
    folder.facts.conclusion = conclusion


def _trainable(result: Result) -> list[str]:
    """A default that failed, as for lack of memory, would only fail again."""
    return [name for name in ("default", "best") if result.trials[result[name].trial].state != "failed"]


def _at_length(repeats: Repeats, entries: dict[str, Any], length: int, seed: int) -> dict[str, Finalist]:
    trained = {name: repeats.train(name, entry.params, length, seed) for name, entry in entries.items()}
    if trained["best"] is None:
        raise TunestreamError(
            f"The winner diverged when trained for {length:,} tokens.\n"
            "Run the same command with a shorter final_length, or without it."
        )
    return {name: finalist for name, finalist in trained.items() if finalist}


def _evaluate(
    context: TrainingContext, finalist: Finalist | None, assessed: Assessment, samples: Samples | None
) -> _Evaluation:
    validation = context.held_out("validation").scores(context.metric, assessed["counts"])
    with finalist.attached(context) if finalist else nullcontext() as weights:
        test = context.score("test", weights) if context.held_out("test") else None
        return _Evaluation(validation, test, samples.answers() if samples else [], assessed.get("guard"))


def _confirm(
    context: TrainingContext, repeats: Repeats, result: Result, length: int, seed: int
) -> Confirmation:
    def scores(name: str) -> Scores | None:
        if name not in _trainable(result):
            return None
        if (finalist := repeats.train(name, result[name].params, length, seed)) is None:
            return None
        evaluation = _evaluate(context, finalist, finalist.assessment, None)
        return evaluation.test or evaluation.validation

    best = scores("best")
    return Confirmation(seed, best, best if result.best.trial == result.default.trial else scores("default"))


def _warn_if_guard_broke(guard: GuardLosses) -> None:
    if (rise := guard.best - guard.base) > guard.tolerance:
        logger.warning(
            "At final_length the guard's loss rose by %.3g, past its tolerance. Choose a shorter one.",
            rise,
        )


def _why_no_winner(context: TrainingContext, result: Result, untrained: Assessment) -> str:
    finished = [trial for trial in result.trials if trial.state == "finished"]
    if context.study.guard and finished:
        rise = min(trial.records["guard"] for trial in finished) - untrained["guard"]
        return (
            f"No finished trial kept to the guard: its loss rose by {rise:.3g} at the least.\n"
            "Start a study with a higher guard.tolerance, lower learning rates, or such data mixed in."
        )
    return "Every trial diverged, so there is no model. Start a study with lower learning rates."
