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
from tunestream.finetune.facts import Assessment, FineTuningFacts
from tunestream.finetune.finalists import Finalist, Repeats
from tunestream.finetune.plan import RunLength, final_length
from tunestream.finetune.samples import Samples, worst_examples
from tunestream.store.folder import StudyFolder
from tunestream.store.records import MODELS, Conclusion, FinalRuns, GuardLosses, SuspectRow
from tunestream.store.result import Result, TrialResult, unmet_requirement
from tunestream.store.trial_result import kept_step
from tunestream.train.scores import Scores
from tunestream.train.weights import Weights
from tunestream.tuning.events import Watch
from tunestream.verdict import Confirmation, Evidence, draw_verdict

logger = logging.getLogger("tunestream")

_Recipe = tuple[dict[str, Any], RunLength]


@dataclass(frozen=True)
class _Evaluation:
    context: TrainingContext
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
    winner = candidate_of(candidates, result.best.params)
    context, study, finalists = winner.context, winner.context.study, _finalists(candidates, folder, result)
    final = final_length(study, context.sizes)
    if final == (planned := winner.prepared.plan.length).full and not planned.is_searched:
        final = None
    judge = _Judge(candidates, Samples(context))
    with Repeats(candidates, folder, watch) as repeats:
        recipes = _recipes(candidates, result, final)
        if final:
            finalists = _at_length(repeats, recipes, study.seed)
        logger.info("Scoring the base model, the default and the best for the verdict.")
        evaluated = {"base": judge.evaluate(context, None, winner.untrained, "base")}
        evaluated |= {name: judge.kept(finalist, name) for name, finalist in finalists.items()}
        for name in recipes.keys() & evaluated.keys():
            recipes[name] = recipes[name][0], evaluated[name].length or recipes[name][1]
        evidence = Evidence(
            validation={name: evaluation.validation for name, evaluation in evaluated.items()},
            test={name: evaluation.test for name, evaluation in evaluated.items() if evaluation.test},
            confirmations=[
                _confirm(judge, repeats, recipes, (study.seed + offset) % 2**32)
                for offset in range(1, study.confirm + 1)
            ],
        )
        shown = {name: evaluated[name] for name in MODELS if name in evaluated}
        conclusion = Conclusion(
            samples=judge.samples.side_by_side({name: found.answers for name, found in shown.items()}),
            sources=description.sources(winner.prepared, result.best.params, recipes["best"][1].full),
            suspect_rows=[SuspectRow(**row) for row in FineTuningFacts(folder.database).suspects or ()],
            data_wait_share=(result.wait_seconds or 0) / (result.train_seconds or 1),
            repeat_tokens=repeats.tokens,
            **evaluated["best"].errors,
        )
        if context.guess is not None:
            conclusion.guess = context.guess
        if study.guard:
            # Another model's loss on the guard says nothing beside this one's.
            losses: dict[str, Any] = {n: e.guard if e.context is context else None for n, e in shown.items()}
            conclusion.guard = GuardLosses(tolerance=study.guard.tolerance, **losses)
            _warn_if_guard_broke(conclusion.guard)
        if final:
            values = {name: result[name].value for name in MODELS[1:] if result[name].value is not None}
            conclusion.final = FinalRuns(length=final, **values)
        with folder.database.transaction():
            folder.facts.conclusion = conclusion
            draw_verdict(folder.result(), evidence, conclusion, study.seed)
            for name, found in evaluated.items():
                if scores := getattr(conclusion, name, None):
                    scores.metrics = found.metrics
                    if found.length:
                        scores.epochs = round(found.length.full / found.context.sizes.epoch_tokens, 3)
            folder.facts.conclusion = conclusion
        export_best(context, finalists["best"], folder)
        repeats.drop_unused()
    conclusion.verdict_seconds = time.monotonic() - began
    folder.facts.conclusion = conclusion


def _finalists(candidates: Sequence[Candidate], folder: StudyFolder, result: Result) -> dict[str, Finalist]:
    """By the names of `Evidence`, the winner first."""

    def finalist(trial: TrialResult, *, of_one_run: bool = False) -> Finalist:
        owner = candidate_of(candidates, trial.params)
        length, seed = owner.prepared.plan.length, owner.context.study.seed
        return Finalist(folder, trial.number, trial.params, seed, length, of_one_run)

    best, default = (result.trials[result[name].trial] for name in ("best", "default"))
    found = {"best": finalist(best)}
    if result.default.value is not None:
        found["default"] = finalist(default, of_one_run=True)
        if best.params == default.params:
            found["trained_on"] = found["best"]
        elif default.cause or default.step >= kept_step(best):
            found["trained_on"] = finalist(default)
        else:
            found["one_run"] = finalist(best, of_one_run=True)
    return found


def _recipes(candidates: Sequence[Candidate], result: Result, final: int | None) -> dict[str, _Recipe]:
    """To train again. A default that failed, as for lack of memory, would only fail again."""
    found = {}
    for name in ("default", "best"):
        if result.trials[result[name].trial].state != "failed":
            owner = candidate_of(candidates, params := result[name].params)
            length, context = owner.prepared.plan.length, owner.context
            if tokens := final and final_length(context.study, context.sizes):
                length = RunLength(tokens, tokens, tokens, length.keeps_best)
            found[name] = params, length
    return found


def _at_length(repeats: Repeats, recipes: dict[str, _Recipe], seed: int) -> dict[str, Finalist]:
    trained = {name: repeats.train(name, *recipe, seed) for name, recipe in recipes.items()}
    if trained["best"] is None:
        raise TunestreamError(
            f"The winner diverged when trained for {recipes['best'][1].full:,} tokens.\n"
            "Run the same command with a shorter final_length, or without it."
        )
    return {name: finalist for name, finalist in reversed(trained.items()) if finalist}


class _Judge:
    """It scores each checkpoint once, under whatever names it comes."""

    def __init__(self, candidates: Sequence[Candidate], samples: Samples) -> None:
        self._candidates, self.samples = candidates, samples
        self._done: dict[tuple[StudyFolder, int, int], _Evaluation] = {}

    def kept(self, finalist: Finalist, name: str = "") -> _Evaluation:
        context = candidate_of(self._candidates, finalist.params).context
        with finalist.attached(context) as (weights, kept):
            if (key := (finalist.folder, finalist.trial, kept.mark)) not in self._done:
                found = self.evaluate(context, weights, kept.assessment, name)
                self._done[key] = replace(
                    found, length=RunLength.exactly(kept.mark, finalist.length.schedule)
                )
        return self._done[key]

    def evaluate(
        self, context: TrainingContext, weights: Weights | None, assessed: Assessment, name: str
    ) -> _Evaluation:
        task, split, validation = context.task, context.judging_split, context.scores_of(assessed)
        outputs = context.outputs(context.held_out(split), weights)
        task.calibration = assessed.get("calibration")
        test = task.score(outputs, context.metric) if split == "test" else None
        metrics = {n: task.score(outputs, Metric(name=n)).value for n in task.reported_metrics(task.facts)}
        metrics[context.metric.label] = (test or validation).value
        errors = {}
        if name == "best":
            errors = task.errors(outputs, split)
            if fields := task.by_field(outputs, context.metric):
                errors["fields"] = fields
            if "classes" not in errors:
                errors["worst"] = worst_examples(context, outputs, test or validation)
        answers = self.samples.answers(context, outputs) if name in MODELS else []
        return _Evaluation(context, validation, test, answers, assessed.get("guard"), metrics, errors)


def _confirm(judge: _Judge, repeats: Repeats, recipes: dict[str, _Recipe], seed: int) -> Confirmation:
    def scores(name: str) -> Scores | None:
        if name not in recipes or (finalist := repeats.train(name, *recipes[name], seed)) is None:
            return None
        evaluation = judge.kept(finalist)
        return evaluation.test or evaluation.validation

    return Confirmation(seed, scores("best"), scores("default"))


def _warn_if_guard_broke(guard: GuardLosses) -> None:
    if (rise := guard.best - guard.base) > guard.tolerance:
        logger.warning(
            "At final_length the guard's loss rose by %.3g, past its tolerance. Choose a shorter one.",
            rise,
        )


def _why_no_winner(candidates: Sequence[Candidate], result: Result) -> str:
    finished = [trial for trial in result.trials if trial.state == "finished"]
    if unmet := unmet_requirement(result):
        return f"There is no model, since {unmet}.\nRaise the budget, or loosen `require` in a new study."
    if candidates[0].context.study.guard and finished:
        rise = min(
            t.records["guard"] - candidate_of(candidates, t.params).untrained["guard"] for t in finished
        )
        return (
            f"No finished trial kept to the guard: its loss rose by {rise:.3g} at the least.\n"
            "Start a study with a higher guard.tolerance, lower learning rates, or such data mixed in."
        )
    return "Every trial diverged, so there is no model. Start a study with lower learning rates."
