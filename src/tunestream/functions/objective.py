"""A user's function as an objective: it gets its rows, and may return a value for each, or a dict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from tunestream.store.checkpoint import Checkpoint
from tunestream.store.database import COUNTERS
from tunestream.workers.execution import Objective, run_segment
from tunestream.workers.messages import Event, Stepped
from tunestream.workers.trial import MisuseError, Trial

if TYPE_CHECKING:
    from tunestream.functions.rows import StudyRows

BY_ROW = "tunestream.by_row"
"""The record of the value on each held-out row."""


@dataclass(frozen=True)
class Function:
    function: Objective
    names: Sequence[str]
    """Of the objectives, where it returns a dict."""
    rows: "StudyRows | None" = None
    keeps_best: bool = False

    def __call__(self, trial: Trial) -> Any:
        if self.rows and self.rows.folds and trial._job.stage == "search":
            return self._cross_validate(trial, self.rows.folds)
        return self._call(trial, 0)

    def _call(self, trial: Trial, fold: int) -> Any:
        if not self.rows:
            return self._first(trial, self.function(trial), 1)
        stage = trial._job.stage
        held_out = self.rows.held_out(stage, fold).rows
        with self.rows.corpus(stage, fold).rows(trial.params.get("mixture"), trial.seed) as stream:
            trial._rows = stream, held_out, self.rows.count(stage, fold)
            try:
                returned = self.function(trial)
            finally:
                trial._end_loop()
        value, by_row = _mean(self._first(trial, returned, len(held_out)), len(held_out))
        if by_row and (self.keeps_best or stage != "search" or trial.stop == trial.total_steps):
            trial.record(**{BY_ROW: by_row})
        return value

    def _first(self, trial: Trial, returned: Any, rows: int) -> Any:
        """What it returned for the first objective. All of a dict is recorded."""
        if not self.names:
            return returned
        given = returned if isinstance(returned, Mapping) else {}
        values = {str(name): _mean(value, rows)[0] for name, value in given.items()}
        if missing := [name for name in self.names if not isinstance(values.get(name), float)]:
            raise MisuseError(
                f'The objective returned no number as "{missing[0]}".\n'
                f"Return a dict with the keys of `direction`: {', '.join(self.names)}."
            )
        trial.record(**values)
        broken = [values[name] for name in self.names if not math.isfinite(values[name])]
        return broken[0] if broken else given[self.names[0]]

    def _cross_validate(self, trial: Trial, folds: int) -> float:
        """Each fold is a trial of its own, whose checkpoint lies inside this one's."""

        def tell(event: Event) -> None:
            if isinstance(event, Stepped):
                trial._listener(event)

        assert self.rows
        saved: dict[int, Checkpoint | None] = {}
        trial.steps(folds=saved)
        outcomes, values = [], []
        for fold in range(folds):
            job = replace(trial._job, checkpoint=saved.get(fold), folder=None, seconds=None)
            outcome = run_segment(lambda own, fold=fold: self._call(own, fold), Trial(job, tell))  # type: ignore[misc]
            if outcome.value is None:
                return math.nan
            saved[fold] = outcome.checkpoint
            outcomes.append(outcome)
            values.append(outcome.value)
        sizes = [len(self.rows.held_out("search", fold).groups) for fold in range(folds)]
        for name, first in outcomes[0].records.items():
            each = [outcome.records.get(name, first) for outcome in outcomes]
            if name == BY_ROW:
                first = [value for own in each for value in own]
            elif name in COUNTERS:
                first = sum(each)
            elif all(isinstance(own, Real) for own in each) and len(set(each)) > 1:
                first = fmean(each, sizes)
            trial.record(**{name: first})
        trial._step, trial._early_cause = trial.stop, outcomes[0].cause
        trial._loop_began = trial._began
        trial._loop_ended = trial._began + sum(outcome.loop_seconds for outcome in outcomes)
        return fmean(values, sizes)


def _mean(returned: Any, count: int) -> tuple[Any, list[float]]:
    """Also the value on each row, where it has one. What holds no numbers passes, to be refused as usual."""
    try:
        values = np.asarray(returned.detach().cpu().double() if hasattr(returned, "detach") else returned)
    except (TypeError, ValueError, RuntimeError):
        return returned, []
    if values.dtype.kind not in "biuf":
        return returned, []
    values = values.astype(np.float64)
    if values.size == 1:
        return values.item(), []
    if values.size != count:
        raise MisuseError(
            f"The objective returned values of shape {values.shape}.\n"
            f"Return one number{f', or one for each of the {count} rows of trial.held_out' * (count > 1)}."
        )
    return float(values.mean()), values.ravel().tolist()
