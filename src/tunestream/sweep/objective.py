"""An outside command as an objective. A step is one report of the metric."""

import logging
import math
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from tunestream.config.sweep import Sweep
from tunestream.errors import InputError
from tunestream.search.fidelity import Fidelity
from tunestream.store.database import COUNTERS, SegmentResult
from tunestream.store.trial_result import CURVE, KEPT_STEP
from tunestream.sweep.command import CommandTemplate
from tunestream.sweep.files import CONFIGS, SCRIPTS, edited
from tunestream.sweep.placeholders import fill
from tunestream.sweep.run import LOG, CommandError, Run
from tunestream.sweep.series import Report, UnclearMetricError
from tunestream.wording import counted, listed, short_path
from tunestream.workers.messages import Stepped
from tunestream.workers.trial import Trial

logger = logging.getLogger(__name__)

_PATIENCE = 120
"""Seconds without a study's first report, after which the metric's name may be wrong."""
_MOST_RECORDS, _MOST_POINTS = 20, 100
_ON_BATCHES = (
    "If it is one batch's value, the last batch alone would score a trial: print the mean under a name of "
    "its own, or score the last N batches with --average N."
)


class CommandObjective:
    def __init__(
        self,
        sweep: Sweep,
        template: CommandTemplate,
        trials: Path,
        digests: dict[str, str],
        segments: list[SegmentResult],
    ) -> None:
        self._sweep, self._template, self._trials = sweep, template, trials
        self._has_reported = any(segment.value is not None for segment in segments)
        self._has_finished = any(segment.state == "finished" for segment in segments)
        self._digests = {} if sweep.ray else digests  # A node's copies have other paths.
        self._watched = [file for file in self._digests if file.endswith(SCRIPTS)]
        self._run: Run | None = None
        self._paused_at: tuple[int, int] | None = None
        """The trial and step of a command that runs on until the search has decided."""
        self._step_seconds = 0.0
        self._warned: set[str] = set()

    def files(self) -> list[Path]:
        return self._template.files()

    def close(self) -> None:
        run, self._run, self._paused_at = self._run, None, None
        if run:
            run.end()

    def __call__(self, trial: Trial) -> float:
        is_check = trial._job.is_check
        if is_check or self._paused_at != (trial.number, trial.start):
            self.close()
        self._paused_at = None
        scratch = tempfile.TemporaryDirectory(prefix="tunestream-") if is_check else None
        folder = Path(scratch.name if scratch else self._trials, str(trial.number))
        try:
            trial.record(folder=str(folder))
            return self._resume(trial, folder) if self._template.resumes else self._follow(trial, folder)
        finally:
            if scratch or not self._paused_at:
                self.close()
            if scratch:
                scratch.cleanup()

    def _follow(self, trial: Trial, folder: Path) -> float:
        """Run a command that can't resume. After a pause it is ended, unless it is this worker's next job."""
        run = self._run or self._start(trial, folder, 0)
        self._wait(trial, run, trial.start)  # After an interruption, the command must catch up.
        for step in trial.steps():
            if not self._wait(trial, run, step + 1):
                break
            if not math.isfinite(run.reports[step].value):
                return self._conclude(trial, run, step + 1, step + 1)
        step = trial._step
        if step < trial.total_steps and len(run.reports) >= step:
            self._paused_at = trial.number, step
            return self._conclude(trial, run, step, step)
        self._wait_for_the_end(trial, run)
        self._check_reported(run)
        self._check_count(trial, run)
        # A run that stops by itself is a finished trial, and pays for the steps that it made.
        trial._step = step = max(trial.start, min(len(run.reports), trial.total_steps))
        if step < trial.total_steps:
            trial._finish_early(f"The command ended after {counted(len(run.reports), 'report')}.")
        return self._conclude(trial, run, len(run.reports), step)

    def _resume(self, trial: Trial, folder: Path) -> float:
        """Run a command that saves in its folder and exits at {trial.stop}."""
        saved, stop = {"step": 0}, trial.stop
        steps = trial.steps(saved=saved)
        if saved["step"] and not folder.is_dir():
            self._warn(
                "A paused trial's folder is missing, so it runs from its start. Ray's nodes must share it."
            )
            saved["step"] = 0
        run = self._start(trial, folder, saved["step"])
        for step in steps:
            count = step + 1 - saved["step"]
            if self._wait(trial, run, count) and not math.isfinite(run.reports[count - 1].value):
                return self._conclude(trial, run, count, step + 1)
        if trial.stop < stop and not run.has_ended:  # Time is up, and it will go on from its last save.
            return self._conclude(trial, run, len(run.reports), trial.stop)
        self._wait_for_the_end(trial, run)
        if saved["step"] and not run.reports:  # It had saved at the stop when the study was killed.
            run = self._start(trial, folder, 0)
            self._wait_for_the_end(trial, run)
        elif saved["step"] and len(run.reports) > stop - saved["step"] + 1:
            self._warn(
                "The command reports more often than {trial.stop} allows. Does it resume, and stop there?"
            )
        self._check_reported(run)
        trial._step = trial.stop = saved["step"] = stop
        return self._conclude(trial, run, len(run.reports), stop)

    def _start(self, trial: Trial, folder: Path, start: int) -> Run:
        self.close()
        if files := edited({file: self._digests[file] for file in self._watched}):
            raise InputError(
                f"{listed(files)} changed during the sweep, so its trials would not be comparable.\n"
                "Undo the change and run the same command to go on, or start a new study with --out."
            )
        folder.mkdir(parents=True, exist_ok=True)
        # A script that finds a checkpoint may resume from it, and its reports would be miscounted.
        for path in () if start else folder.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != LOG:
                path.unlink()
        own = {"folder": str(folder), "number": trial.number, "seed": trial.seed}
        own |= {"start": start, "stop": trial.stop, "total_steps": trial.total_steps}
        values, events = self._template.values(trial.params, own), self._sweep.tensorboard
        place = Path(self._sweep.cwd, fill(events, values)) if events else None
        credentials = self._template.credentials(self._digests)
        self._run = Run(self._template.prepare(values), folder, self._sweep, place, credentials)
        return self._run

    def _wait(self, trial: Trial, run: Run, count: float) -> bool:
        """Wait for `count` reports. Returns False if the run ends with fewer."""
        began = told_at = time.monotonic()
        while len(run.reports) < count and not run.has_ended:
            if not run.read() or (now := time.monotonic()) - told_at < 1:
                continue
            told_at = now  # Output is a sign of life.
            trial._listener(Stepped(trial.number, max(trial.start, trial._step - 1), {}))
            if now - began >= _PATIENCE and self._sweep.steps and not (self._has_reported or run.reports):
                metric, logs = self._sweep.metric, short_path(self._trials)
                self._warn(f"No {metric} yet; the logs are in {logs}. {run.names}", "silence")
        self._has_reported |= bool(run.reports)
        if len(run.reports) < count and run.tree.status:
            trial._step = max(trial.start, trial._step - (count < math.inf))
            raise run.failure()
        return len(run.reports) >= count

    def _wait_for_the_end(self, trial: Trial, run: Run) -> None:
        self._wait(trial, run, math.inf)
        # A configuration that a whole run has left alone is not one that the command writes.
        if configs := {file: digest for file, digest in self._digests.items() if file.endswith(CONFIGS)}:
            self._watched = sorted({*self._watched, *configs.keys() - edited(configs)})

    def _check_reported(self, run: Run) -> None:
        if not run.reports and self._has_reported:
            raise CommandError(run.no_metric(), "silence")
        if not run.reports:
            raise InputError(run.no_metric())

    def _check_count(self, trial: Trial, run: Run) -> None:
        """Compare a whole run's reports with --steps."""
        self._check_batches(run)
        sweep, count = self._sweep, len(run.reports)
        metric, steps = sweep.metric, sweep.steps
        reported = f"A run reported {metric} {counted(count, 'time')}"
        is_named_exactly = sweep.pattern or sweep.tensorboard
        if count == 1 and (steps or 0) > 2 and not trial.number and not is_named_exactly:
            raise UnclearMetricError(
                f"--steps is {steps}, but only this line gave {metric}:\n    {run.example}\n"
                f"If it is the score, leave out --steps. Otherwise change --metric. {run.names}"
            )
        if steps and count >= max(2 * steps, steps + 2) and not self._is_settled:
            raise UnclearMetricError(
                f"{reported}, and --steps is {steps}. Its first report:\n    {run.example}\n"
                f"If each report is a whole evaluation, give --steps {count}. {_ON_BATCHES}"
            )
        self._has_finished = True
        if steps is None and count > 2:
            self._warn(
                f"{reported}. With --steps {count}, a new sweep would stop weak trials early.", "count"
            )
        elif steps and not steps <= count <= steps + 1:  # A last evaluation often follows the training.
            self._warn(f"{reported}, and --steps is {steps}. Its last report counts.", "count")

    @property
    def _is_settled(self) -> bool:
        """Whether it is too late, or needless, to ask if the reports are those of single batches."""
        return self._has_finished or "average" in self._sweep.model_fields_set

    def _check_batches(self, run: Run) -> None:
        series = run.candidates(self._sweep.metric).main
        if series and series.is_per_batch and not self._is_settled:
            raise UnclearMetricError(
                f"{self._sweep.metric} seems to be printed for each batch:\n    {run.example}\n"
                f"If each line is a whole evaluation or a running mean, give --average 1. {_ON_BATCHES}"
            )

    def _conclude(self, trial: Trial, run: Run, count: int, step: int) -> float:
        """Record the curve and return the score. The run's first `count` reports reach up to `step`."""
        self._check_batches(run)
        values = [report.value for report in run.reports[:count]]
        last, sweep = run.reports[count - 1], self._sweep

        def score(count: int) -> float:
            window = values[max(0, count - sweep.average) : count]
            return sum(window) / len(window)

        others = [name for name in last.others if name not in (*COUNTERS, "folder", sweep.metric)]
        records: dict[str, Any] = {name: last.others[name] for name in others[:_MOST_RECORDS]}
        records |= {name: value for name, value in run.required.items() if name in sweep.direction}
        records |= {name: last.others[name] for name in sweep.watched if name in last.others}
        if sweep.metric in sweep.watched:
            records[sweep.metric] = score(count)
        if run.has_ended and not self._paused_at:
            records |= {name: value for name, value in run.required.items() if name != sweep.metric}
            for name in sweep.watched - records.keys() if step == trial.total_steps else ():
                outcome = "win" if name in sweep.require else "be on the front"
                self._warn(f"A run ended without reporting {name}, so it can't {outcome}. {run.names}", name)
        # A command that resumes counts its reports from where it stood.
        before = step - count if self._template.resumes else 0
        rungs = Fidelity.of(trial.total_steps, resumable=False).rungs
        every = math.ceil(trial.total_steps / _MOST_POINTS)
        passed = [
            at
            for at in range(max(trial.start, before) + 1, min(step, before + count))
            if at in rungs or not at % every
        ]
        points = [*((at, score(at - before)) for at in passed), (step, score(count))]
        trial.record(**records | {CURVE: [p for p in points if math.isfinite(p[1])], KEPT_STEP: step})
        self._time_the_steps(trial, run.reports)
        return score(count)

    def _time_the_steps(self, trial: Trial, reports: list[Report]) -> None:
        """Split start-up from the first step for a time budget, by assuming an average first step."""
        times = [report.at for report in reports if report.at >= trial._began]
        if len(times) > 1:
            self._step_seconds = (times[-1] - times[0]) / (len(times) - 1)
        if times and len(times) == len(reports) and trial.total_steps > 1:
            trial._end_loop()
            trial._loop_began = max(trial._loop_began, min(times[0], trial._loop_ended) - self._step_seconds)
            trial._fastest_step = min(trial._fastest_step, self._step_seconds)

    def _warn(self, message: str, topic: str | None = None) -> None:
        if (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", message)
