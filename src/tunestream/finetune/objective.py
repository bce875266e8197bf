"""Built-in fine-tuning, as an ordinary objective of the driver."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunestream.errors import InputError
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.finetune.local_files import local_files, relocated
from tunestream.train.device import tuned_cpu
from tunestream.workers.trial import Trial

STEPS = 100
"""A step is a hundredth of a run's tokens, so trials with different batch sizes compare at equal cost."""


@dataclass
class FineTuning:
    context: TrainingContext
    length: int
    untrained: Assessment
    """The base model's assessment, which holds for any trial that has yet to fill its first batch."""

    def __call__(self, trial: Trial) -> float:
        with tuned_cpu(), self.context.training(trial.params, self.length, trial.seed) as (run, examples):
            trial.autosave(600)
            steps = trial.steps(run=run)
            tokens_before, seconds = run.tokens, 0.0
            trial.record(tokens=0, train_seconds=0.0)
            for step in steps:
                began = time.perf_counter()
                for _ in run.updates_until(self.length * (step + 1) // trial.total_steps):
                    seconds += time.perf_counter() - began
                    trial.record(
                        tokens=run.tokens - tokens_before, train_seconds=seconds, wait_seconds=examples.waited
                    )
                    if run.diverged:
                        return math.nan
                    trial.save_if_due()
                    began = time.perf_counter()
                seconds += time.perf_counter() - began
            if not run.updates and trial.stop == trial.total_steps:
                raise InputError(
                    f"No example fits into a run of {self.length:,} tokens. Give a longer train.length."
                )
            began = time.perf_counter()
            found: dict[str, Any] = dict(self.context.assess(run.weights) if run.updates else self.untrained)
        if trial.stop < trial.total_steps:
            del found["counts"]  # Only the verdict needs scores by example.
        value: float = found.pop("value")
        trial.record(**found, eval_seconds=time.perf_counter() - began)
        return value

    def files(self) -> list[Path]:
        """What a machine that doesn't share our disk needs a copy of."""
        return local_files(self.context.study)

    def relocate(self, mapping: dict[Path, Path]) -> None:
        old = self.context
        self.context = TrainingContext(relocated(old.study, mapping), old.choices, None)
