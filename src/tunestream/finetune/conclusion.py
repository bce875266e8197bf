"""After the search: score the finalists on the test set, draw the verdict, write best/."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tunestream.config.scoring import Metric
from tunestream.errors import TunestreamError
from tunestream.finetune import description
from tunestream.finetune.base_models import Candidate, candidate_of
from tunestream.finetune.best_model import export_best
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.finetune.finalists import Finalist, Repeats
from tunestream.finetune.plan import RunLength, final_length
from tunestream.finetune.samples import Samples, worst_examples
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Conclusion, FinalRuns, GuardLosses
from tunestream.store.result import Result
from tunestream.train.scores import Scores
from tunestream.train.weights import Weights
from tunestream.tuning.events import Watch
from tunestream.verdict import Confirmation, Evidence, draw_verdict

logger = logging.getLogger("tunestream")


@dataclass(frozen=True)
class _Evaluation:
    validation: Scores
    test: Scores | None
    answers: list[str | None]
    guard: float | None
    metrics: dict[str, float]
    errors: dict[str, Any]
    """Of the winner, as fields of `Conclusion`."""
    length: RunLength | None = None
    """Of a run that ends at this very checkpoint."""


def conclude(candidates: Sequence[Candidate], folder: StudyFolder, watch: Watch) -> None:
    """With several models, the base is the winner's, and the default that of the first in the list."""
    result, began = folder.result(), time.monotonic()
    if result.best is None:
        raise TunestreamError(_why_no_winner(candidates, result))
    owners = {name: candidate_of(candidates, result[name].params) for name in ("default", "best")}
    owners["base"] = winner = owners["best"]
    contexts = {name: owner.context for name, owner in owners.items()}
    context, study = winner.context, winner.context.study
    lengths = {name: owners[name].prepared.plan.length for name in _trainable(result)}
    entries = {name: result[name] for name in ("default", "best") if result[name].value is not None}
    finalists = {n: Finalist(folder, e.trial, e.params, study.seed, lengths[n]) for n, e in entries.items()}
    final = final_length(study, context.sizes)
    final = None if final == lengths["best"].full and not lengths["best"].is_searched else final
    with Repeats(candidates, folder, watch) as repeats:
        if final:
            for name, length in lengths.items():
                tokens = final_length(study, contexts[name].sizes) or final
                lengths[name] = RunLength(tokens, tokens, tokens, length.keeps_best)
            finalists = _at_length(repeats, result, lengths, study.seed)
        logger.info("Scoring the base model, the default and the best for the verdict.")
        samples = Samples(context)
        evaluated = {"base": _evaluate(context, None, winner.untrained, samples)}
        evaluated["best"] = _evaluate_kept(context, finalists["best"], samples, wins=True)
        if default := finalists.get("default"):
            same = default == finalists["best"]
            evaluated["default"] = (
                evaluated["best"] if same else _evaluate_kept(contexts["default"], default, samples)
            )
        lengths |= {name: found.length for name, found in evaluated.items() if found.length}
        evidence = Evidence(
            validation={name: evaluation.validation for name, evaluation in evaluated.items()},
            test={name: evaluation.test for name, evaluation in evaluated.items() if evaluation.test},
            confirmations=[
                _confirm(contexts, repeats, result, lengths, (study.seed + offset) % 2**32)
                for offset in range(1, study.confirm + 1)
            ],
        )
        conclusion = Conclusion(
            samples=samples.side_by_side({name: found.answers for name, found in evaluated.items()}),
            sources=description.sources(winner.prepared, result.best.params, lengths["best"].full),
            data_wait_share=(result.wait_seconds or 0) / (result.train_seconds or 1),
            repeat_tokens=repeats.tokens,
            **evaluated["best"].errors,
        )
        if context.guess is not None:
            conclusion.guess = context.guess
        if study.guard:
            # Another model's loss on the guard says nothing beside this one's.
            losses: dict[str, Any] = {
                n: found.guard if owners[n] is winner else None for n, found in evaluated.items()
            }
            conclusion.guard = GuardLosses(tolerance=study.guard.tolerance, **losses)
            _warn_if_guard_broke(conclusion.guard)
        if final:
            conclusion.final = FinalRuns(length=final, **{name: e.value for name, e in entries.items()})
        with folder.database.transaction():
            folder.facts.conclusion = conclusion
            draw_verdict(folder.result(), evidence, conclusion, study.seed)
            for name, found in evaluated.items():
                scores = getattr(conclusion, name)
                scores.metrics = found.metrics
                if found.length:
                    scores.epochs = round(found.length.full / contexts[name].sizes.epoch_tokens, 3)
            folder.facts.conclusion = conclusion
        export_best(context, finalists["best"], folder)
        repeats.drop_unused()
    conclusion.verdict_seconds = time.monotonic() - began
    folder.facts.conclusion = conclusion


def _trainable(result: Result) -> list[str]:
    """A default that failed, as for lack of memory, would only fail again."""
    return [name for name in ("default", "best") if result.trials[result[name].trial].state != "failed"]


def _at_length(
    repeats: Repeats, result: Result, lengths: dict[str, RunLength], seed: int
) -> dict[str, Finalist]:
    trained = {name: repeats.train(name, result[name].params, each, seed) for name, each in lengths.items()}
    if trained["best"] is None:
        raise TunestreamError(
            f"The winner diverged when trained for {lengths['best'].full:,} tokens.\n"
            "Run the same command with a shorter final_length, or without it."
        )
    return {name: finalist for name, finalist in trained.items() if finalist}


def _evaluate_kept(
    context: TrainingContext, finalist: Finalist, samples: Samples | None, *, wins: bool = False
) -> _Evaluation:
    with finalist.attached(context) as (weights, kept):
        found = _evaluate(context, weights, kept.assessment, samples, wins=wins)
    return replace(found, length=RunLength.exactly(kept.mark, finalist.length.schedule))


def _evaluate(
    context: TrainingContext,
    weights: Weights | None,
    assessed: Assessment,
    samples: Samples | None,
    *,
    wins: bool = False,
) -> _Evaluation:
    task, split, validation = context.task, context.judging_split, context.scores_of(assessed)
    outputs = context.outputs(context.held_out(split), weights)
    test = task.score(outputs, context.metric) if split == "test" else None
    metrics = {name: task.score(outputs, Metric(name=name)).value for name in task.reported_metrics()}
    metrics[context.metric.label] = (test or validation).value
    errors = {}
    if wins:
        errors = task.errors(outputs, split) or {
            "worst": worst_examples(context, outputs, test or validation)
        }
    answers = samples.answers(context, weights) if samples else []
    return _Evaluation(validation, test, answers, assessed.get("guard"), metrics, errors)


def _confirm(
    contexts: dict[str, TrainingContext],
    repeats: Repeats,
    result: Result,
    lengths: dict[str, RunLength],
    seed: int,
) -> Confirmation:
    def scores(name: str) -> Scores | None:
        if name not in lengths:
            return None
        if (finalist := repeats.train(name, result[name].params, lengths[name], seed)) is None:
            return None
        evaluation = _evaluate_kept(contexts[name], finalist, None)
        return evaluation.test or evaluation.validation

    best = scores("best")
    return Confirmation(seed, best, best if result.best.trial == result.default.trial else scores("default"))


def _warn_if_guard_broke(guard: GuardLosses) -> None:
    if (rise := guard.best - guard.base) > guard.tolerance:
        logger.warning(
            "At final_length the guard's loss rose by %.3g, past its tolerance. Choose a shorter one.",
            rise,
        )


def _why_no_winner(candidates: Sequence[Candidate], result: Result) -> str:
    finished = [trial for trial in result.trials if trial.state == "finished"]
    if candidates[0].context.study.guard and finished:
        rise = min(
            t.records["guard"] - candidate_of(candidates, t.params).untrained["guard"] for t in finished
        )
        return (
            f"No finished trial kept to the guard: its loss rose by {rise:.3g} at the least.\n"
            "Start a study with a higher guard.tolerance, lower learning rates, or such data mixed in."
        )
    return "Every trial diverged, so there is no model. Start a study with lower learning rates."
