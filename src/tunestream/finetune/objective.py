"""Built-in fine-tuning, as an ordinary objective of the driver."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tunestream.config.models import candidate_name
from tunestream.data.training import ExampleStream
from tunestream.errors import InputError
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.finetune.kept import ScoredRun
from tunestream.finetune.local_files import local_files
from tunestream.finetune.plan import STEPS, RunLength
from tunestream.search.ranking import Ranking
from tunestream.store.trial_result import CURVE, DIVERGED_LATE, GUARD_RISE, HISTORY, KEPT_STEP, TRAINING
from tunestream.train.device import tuned_cpu
from tunestream.workers.trial import Trial


@dataclass
class FineTuning:
    context: TrainingContext
    length: RunLength
    ranking: Ranking
    untrained: Assessment
    """The base model's assessment, which holds for any trial that has yet to fill its first batch."""
    measures: dict[str, float] = field(default_factory=dict)
    """What `require` asks of the base model."""

    def __call__(self, trial: Trial) -> float:
        """The kept checkpoint's score: what the trial would give if it ended here."""
        training = self.context.training(
            trial.params, self.length.schedule, trial.seed, fresh=not trial.start
        )
        with tuned_cpu(), training as (run, examples):
            trial.autosave(600)
            scored = ScoredRun(self.context, run, self.length, self.ranking)
            steps = trial.steps(run=scored)
            segment = _Segment(trial, scored, examples)
            for step in steps:
                start, stop = self.length.tokens_at(step), self.length.tokens_at(step + 1)
                for mark in self._scored_marks(start, stop):
                    if segment.train_until(mark):
                        segment.score(mark, self.untrained)
                if not segment.train_until(stop):
                    break
                if cause := self.context.task.stop_cause(run.history):
                    segment.score(stop, self.untrained)
                    scored.stop_cause = cause
                    break
            else:
                segment.score(self.length.tokens_at(trial.stop), self.untrained)
        self._record_curves(trial, scored)
        if run.diverged and not self._survives_divergence(scored):
            return math.nan
        if not run.updates and trial.stop >= trial.total_steps:
            raise InputError(
                f"No example fits into a run of {self.length.full:,} tokens. Give a longer train.length."
            )
        if cause := DIVERGED_LATE if run.diverged else scored.stop_cause:
            trial._finish_early(cause)
        assert scored.kept
        found: dict[str, Any] = dict(scored.kept.assessment)
        if trial.stop < trial.total_steps:
            del found["counts"]  # They are large, and the verdict reads them from the checkpoint.
        found.pop("calibration", None)
        if "guard" in found:
            found[GUARD_RISE] = found["guard"] - self.untrained["guard"]
        found |= found.pop("required", {}) | self.measures
        value: float = found.pop("value")
        trial.record(**found, **{KEPT_STEP: self._step_at(scored.kept.mark)})
        return value

    def _scored_marks(self, start: int, stop: int) -> list[int]:
        """Besides a segment's end: each epoch's end within the full run, and each multiple of that run."""
        full, epoch = self.length.full, self.context.sizes.epoch_tokens
        every = epoch if self.length.keeps_best and stop <= full else full
        # An epoch that ends just before the run does is not worth a score of its own.
        marks = range((start // every + 1) * every, stop + 1, every)
        return [mark for mark in marks if not 0 < full - mark < epoch / 10]

    def _survives_divergence(self, scored: ScoredRun) -> bool:
        kept = scored.kept
        if kept is None or not scored.has_candidate:
            return False
        return (
            kept.mark >= self.length.full
            or self.ranking.gain(kept.assessment["value"], self.untrained["value"]) > 0
        )

    def _step_at(self, tokens: int) -> int:
        return -(-tokens * STEPS // self.length.full)

    def _record_curves(self, trial: Trial, scored: ScoredRun) -> None:
        epoch = self.context.sizes.epoch_tokens
        history = [
            {
                "step": round(tokens * STEPS / self.length.full, 2),
                "epochs": round(tokens / epoch, 4),
                "tokens": tokens,
            }
            | means
            for tokens, means in scored.run.history.points()
        ]
        curve = [
            (self._step_at(mark), value if math.isfinite(value) else None) for mark, value in scored.curve
        ]
        trial.record(**{HISTORY: history, CURVE: curve})


@dataclass
class FineTuningOfEach:
    """One objective for all of a study's base models."""

    objectives: dict[str | None, FineTuning]

    def __call__(self, trial: Trial) -> float:
        return self.objectives[candidate_name(trial.params)](trial)

    def files(self) -> list[Path]:
        """What a machine that doesn't share our disk needs a copy of."""
        studies = (objective.context.study for objective in self.objectives.values())
        return list(dict.fromkeys(file for study in studies for file in local_files(study)))

    def relocate(self, mapping: dict[Path, Path]) -> None:
        for objective in self.objectives.values():
            objective.context = objective.context.relocated(mapping)


class _Segment:
    """Trains and scores, and keeps the trial's records current for those who watch."""

    def __init__(self, trial: Trial, scored: ScoredRun, examples: ExampleStream) -> None:
        self._trial, self._scored, self._examples = trial, scored, examples
        self._tokens_before, self._training, self._scoring = scored.run.tokens, 0.0, 0.0
        trial.record(tokens=0, train_seconds=0.0)

    def train_until(self, mark: int) -> bool:
        """Whether the run can go on."""
        scored, run = self._scored, self._scored.run
        if scored.stop_cause:
            return False
        began = time.perf_counter()
        for _ in run.updates_until(mark, scored.before_training):
            self._training += time.perf_counter() - began
            latest = {
                own: means[name] for _, means in run.history.points(1) for name, own in TRAINING.items()
            }
            self._trial.record(
                tokens=run.tokens - self._tokens_before,
                train_seconds=self._training,
                wait_seconds=self._examples.waited,
                **latest,
            )
            if not run.diverged:
                self._trial.save_if_due()
            began = time.perf_counter()
        self._training += time.perf_counter() - began
        return not run.diverged

    def score(self, mark: int, untrained: Assessment) -> None:
        scored, began = self._scored, time.perf_counter()
        if scored.curve and scored.curve[-1][0] >= mark:
            return
        if scored.run.updates:
            scored.score(mark)
        else:
            scored.add(mark, untrained)
        self._scoring += time.perf_counter() - began
        self._trial.record(eval_seconds=self._scoring)
