"""After the search: the winner and the default are scored on the test rows, and the verdict is drawn."""

import logging
import math
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np

from tunestream import wording
from tunestream.functions.objective import BY_ROW, Function
from tunestream.functions.rows import StudyRows
from tunestream.search.space import Space
from tunestream.store import randomness
from tunestream.store.checkpoint_store import earlier_slot
from tunestream.store.folder import StudyFolder
from tunestream.store.records import Conclusion
from tunestream.store.result import Result, TrialResult, conclusion_of
from tunestream.store.trial_result import kept_step
from tunestream.train.scores import Formula, Scores
from tunestream.tuning.settings import Settings
from tunestream.verdict import Confirmation, Evidence, advice, draw_verdict
from tunestream.workers import start_workers
from tunestream.workers.dispatch import Dispatcher
from tunestream.workers.interrupts import stopping_on_signals
from tunestream.workers.messages import Job, Outcome

logger = logging.getLogger("tunestream")


def conclude(
    objective: Function, rows: StudyRows, space: Space, folder: StudyFolder, settings: Settings, confirm: int
) -> None:
    result = folder.result()
    finalists = {
        name: result.trials[entry.trial]
        for name in ("best", "default")
        if (entry := result[name]) and entry.value is not None
    }
    confirm *= len({trial.number for trial in finalists.values()}) > 1
    stored = conclusion_of(result)
    is_whole = stored.verdict_seconds is not None and confirm == len(
        stored.confirm.runs if stored.confirm else ()
    )
    if is_whole or not result.best:
        return
    began, killable = folder.seconds, bool(settings.timeout)
    workers = start_workers(objective, 1, settings.ray, settings.files, killable=killable)
    with stopping_on_signals(), randomness.preserved(), closing(workers):
        judge = _Judge(Dispatcher(workers, None, lambda seconds: None), rows, space, folder, settings)
        trials = {trial.number: trial for trial in finalists.values()}
        tested = {number: judge.test(trial, number == result.best.trial) for number, trial in trials.items()}
        if all(_repeats(trial, tested[number]) for number, trial in trials.items()):
            logger.warning(
                "With the test rows, the objective returned its validation score again, so there is no test "
                "score. After its loop, have it score `trial.held_out`."
            )
            tested, judge.has_failed, confirm = dict.fromkeys(tested), True, 0
        repeats = [
            Confirmation(
                seed, judge.repeat(finalists["best"], seed), judge.repeat(finalists["default"], seed)
            )
            for seed in ((settings.seed + offset) % 2**32 for offset in range(1, confirm + 1))
        ]
    validated = {
        n: judge.scores(trial.value, trial.records.get(BY_ROW), False) for n, trial in trials.items()
    }
    validation, test = (
        {name: scores for name, trial in finalists.items() if (scores := found[trial.number])}
        for found in (validated, tested)
    )
    draw_verdict(result, Evidence(validation, test, repeats), conclusion := Conclusion(), settings.seed)
    if "" in validation["best"].counts:
        _without_rows(result, conclusion)
    if not result.default and conclusion.advice is not None:
        conclusion.advice.insert(0, "To measure the gain over your present values, give each as a `prior`.")
    # A failed call is made again by the next command, since the objective may be mended by then.
    conclusion.verdict_seconds = None if judge.has_failed else folder.seconds - began
    folder.facts.conclusion = conclusion


def _repeats(trial: TrialResult, tested: Scores | None) -> bool:
    """Whether the test's values are those of the search. A perfect score may well be."""
    if tested is None or trial.value in (0, 1):
        return False
    values = np.concatenate(list(tested.counts.values()))[:, 0].tolist()
    return bool(values == trial.records.get(BY_ROW, [trial.value]))


def _without_rows(result: Result, conclusion: Conclusion) -> None:
    """One number for all rows can't be resampled."""
    for scores in filter(None, (conclusion.best, conclusion.default)):
        scores.validation_by_source = scores.test_by_source = None
    conclusion.advice = advice.advise(result, conclusion)
    if conclusion.gain and conclusion.gain.low is None:
        conclusion.outcome, gain = "untested", wording.score(conclusion.gain.value, 2)
        conclusion.verdict = (
            f"The winner's gain over the default on the test rows is {gain}, "
            "but it can't be told from noise unless the objective returns a value for each row."
        )


class _Judge:
    def __init__(
        self, dispatcher: Dispatcher, rows: StudyRows, space: Space, folder: StudyFolder, settings: Settings
    ) -> None:
        self._dispatcher, self._rows, self._space, self._settings = dispatcher, rows, space, settings
        self._checkpoints, self._stored = folder.checkpoints, folder.database.trials()
        self._has_test, self.has_failed = bool(rows.held_out("test").groups), False

    def test(self, trial: TrialResult, is_winner: bool) -> Scores | None:
        """With folds it is first trained on all of them, and that is the winner's checkpoint from then on."""
        job, saved = self._job(trial, self._settings.seed % 2**32), self._checkpoints.kept(trial.number)
        if self._rows.folds:
            if (refitted := self._run(replace(job, stage="refit"))).value is None:
                return None
            if (saved := refitted.checkpoint) and is_winner:
                with self._checkpoints.transaction():
                    self._checkpoints.put(earlier_slot(trial.number), saved)
        return self._tested(replace(job, checkpoint=saved if saved and saved.is_sound() else None))

    def repeat(self, trial: TrialResult, seed: int) -> Scores | None:
        """On the test rows, or without any on the validation rows."""
        job = replace(self._job(trial, seed), stage="refit" if self._has_test else "search")
        if (trained := self._run(job)).value is not None and self._has_test:
            return self._tested(replace(job, checkpoint=trained.checkpoint))
        return self.scores(trained.value, trained.records.get(BY_ROW), False)

    def _job(self, trial: TrialResult, seed: int) -> Job:
        params, settings = self._space.from_json(self._stored[trial.number]), self._settings
        timeout = settings.timeout and settings.timeout * len(trial.segments)
        return Job(trial.number, params, seed, kept_step(trial), settings.steps, timeout=timeout)

    def _tested(self, job: Job) -> Scores | None:
        if not self._has_test:
            return None
        outcome = self._run(replace(job, stage="test", is_check=True))
        return self.scores(outcome.value, outcome.records.get(BY_ROW), True)

    def _run(self, job: Job) -> Outcome:
        if (outcome := self._dispatcher.run_alone(job)).state == "failed":
            self.has_failed = True
            how = "with the test rows and no steps left" if job.checkpoint else "to be trained again"
            logger.warning("Trial %d was called %s, and failed:\n%s", job.trial, how, outcome.cause)
        return outcome

    def scores(self, value: float | None, by_row: list[float] | None, is_test: bool) -> Scores | None:
        """Every row counts alike. One number for all rows stands as one row, of a source with no name."""
        if value is None or not math.isfinite(value):
            return None
        folds = range(self._rows.folds or 1)
        held = [self._rows.held_out("test")] if is_test else [self._rows.held_out("search", n) for n in folds]
        sources = [source for own in held for source in own.sources] if by_row else [""]
        groups = np.array([group for own in held for group in own.groups] if by_row else [0], np.uint64)
        counts, sizes = np.array([[own, 1] for own in by_row or [value]], np.float64), Counter(sources)
        members = {name: np.array(sources) == name for name in sizes}
        return Scores(
            Formula("maximize" if self._settings.ranking.maximizes else "minimize"),
            {name: counts[rows] for name, rows in members.items()},
            {name: groups[rows] for name, rows in members.items()},
            dict(sizes),
        )
