"""Weights & Biases: a run for the search and one for the verdict, in one group.

Starting a run takes seconds, so trials are rows in the search's run and not runs of their own.
"""

import os
from typing import Any

from tunestream.report.trackers.tracker import Entry, Tracker, final_scores, winning_params
from tunestream.store.result import Result, conclusion_of, stored_params
from tunestream.tuning.events import Progress
from tunestream.wording import flat


class WeightsAndBiases(Tracker):
    _run: Any = None

    def start(self, job: str = "search") -> None:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "tunestream"),
            group=os.environ.get("WANDB_RUN_GROUP", self.name),
            name=f"{self.name}-{job}",
            job_type=job,
            dir=os.environ.get("WANDB_DIR", self.out),
            reinit="create_new",  # A run that the user's own code has open is left as it is.
            # Capturing the console would upload every frame of the live view.
            settings=wandb.Settings(console="off", quiet=True),
        )

    def log_segment(self, entry: Entry, progress: Progress) -> None:
        segment, params, values, history = entry
        row: dict[str, Any] = {"trial": segment.trial, "trial_step": segment.stop, "state": segment.state}
        row |= {"budget_used": progress.used} | {f"params/{name}": value for name, value in params.items()}
        if segment.trial == progress.best and segment.state == "finished":
            row[f"best_{self.metric}"] = segment.value
        self._run.log(values | row)
        if history:  # Each trial has a section of plots, against its own tokens.
            section = f"trial-{segment.trial}"
            self._run.define_metric(f"{section}/*", step_metric=f"{section}/tokens")
            for tokens, at in history.items():
                self._run.log(flat({section: at | {"tokens": tokens}}, "/"))

    def log_result(self, result: Result) -> None:
        import wandb

        self.start("verdict")
        self._run.config.update(winning_params(result))
        self._run.notes = conclusion_of(result).verdict
        params = list(map(flat, stored_params(result)))
        names = list(dict.fromkeys(name for found in params for name in found))
        rows = [
            [trial.number, trial.state, trial.step, trial.value, *map(found.get, names)]
            for trial, found in zip(result.trials, params, strict=True)
        ]
        columns = ["trial", "state", "step", self.metric, *(f"params/{name}" for name in names)]
        table = wandb.Table(columns=list(columns), data=rows, allow_mixed_types=True)
        self._run.log(final_scores(result) | {"all_trials": table})

    def close(self) -> None:
        if self._run is not None:
            self._run.finish()
