"""The `Trial` passed to an objective, which covers one segment."""

import json
import math
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from tunestream.errors import InputError, TunestreamError
from tunestream.store import checkpoint, objects, randomness
from tunestream.store.database import counters_in, scalars
from tunestream.workers.interrupts import raise_if_interrupted
from tunestream.workers.messages import Job, Listener, Saved, Stepped
from tunestream.workers.streams import DatasetStreams
from tunestream.workers.unsaved import UnsavedState, describe_restarts

if TYPE_CHECKING:
    from tunestream.data.row_corpus import TrainingRows

_UNSAVED, _POSITION = "unsaved", "position"
"""The keys beside a checkpoint's random state: `UnsavedState.changed()`, and the state of `Trial.data`."""


class MisuseError(TunestreamError):
    """The objective misused `Trial`. Stops the study if no trial has finished, else fails that trial."""


class _NoDataError(InputError, AttributeError):
    """So `hasattr` and debuggers work on any trial."""


class Trial:
    def __init__(self, job: Job, listener: Listener) -> None:
        self.params: dict[str, Any] = _copy_containers(job.params)
        self.number = job.trial
        self.seed = job.seed
        """The same for every trial of a study."""
        self.start = job.checkpoint.step if job.checkpoint else 0
        """The first step of this segment."""
        self.stop = job.stop
        """One past its last step. A time budget that runs out lowers it."""
        self.total_steps = job.total_steps
        """The steps of a full run, which a learning-rate schedule should span."""
        self._job, self._listener = job, listener
        self._objects: dict[str, Any] | None = None
        self._records: dict[str, Any] = {}
        self._random_state: Any = None
        """As restored, and from the end of the loop as it will be saved."""
        self._step = self.start
        self._began = self._saved_at = self._save_checked_at = self._reported_at = time.monotonic()
        self._loop_began = self._loop_ended = 0.0
        self._fastest_step = math.inf
        self._save_every = math.inf
        self._early_cause: str | None = None
        self._unsaved: UnsavedState | None = None
        self._restarts: str | None = None
        self._rows: tuple[TrainingRows, Any, int] | None = None

    @property
    def data(self) -> "TrainingRows":
        """The endless training stream. Inside the loop it goes on where the last segment's loop ended."""
        return self._given_rows()[0]

    @property
    def held_out(self) -> Any:
        """A `datasets.Dataset`: the validation rows, or for the verdict the test rows."""
        return self._given_rows()[1]

    @property
    def training_rows(self) -> int:
        """How many rows the sources of `data` hold together."""
        return self._given_rows()[2]

    def _given_rows(self) -> "tuple[TrainingRows, Any, int]":
        if self._rows is None:
            raise _NoDataError("The objective asks its trial for rows, and has none. Give tune() `data=`.")
        return self._rows

    def __repr__(self) -> str:
        return f"Trial(number={self.number}, params={self.params}, start={self.start}, stop={self.stop})"

    def steps(self, /, **state: Any) -> Iterator[int]:
        """Restore these objects in place, now, and yield this segment's step numbers.

        Random state is restored just before the first step and captured when the loop ends.
        The objects are saved when the objective returns.
        """
        if self._objects is not None:
            raise InputError(
                "The objective called trial.steps() twice. Call it once, with all of the objects."
            )
        for name, value in state.items():
            objects.check(name, value)
        self._objects = state
        if saved := self._job.checkpoint:
            self._random_state = checkpoint.load(saved, state, plain=self._job.plain)
        return self._loop(state, sys._getframe(1))

    def record(self, /, **values: Any) -> None:
        """Store JSON data, arrays or tensors beside this segment's value."""
        try:
            self._records |= json.loads(json.dumps(values, default=_as_list))
        except (TypeError, ValueError) as error:
            raise MisuseError(
                f"trial.record() cannot store {', '.join(values)}: {error}.\n"
                "Give numbers, strings, arrays or tensors, or lists and dicts of them."
            ) from None

    def autosave(self, seconds: float = 600) -> None:
        """Also save between steps, at least this often, so that a kill loses less than a segment."""
        self._save_every = seconds

    def save_if_due(self) -> None:
        """With `autosave`, allow a save inside a long step. On resume, that step is yielded again."""
        self._save_if_due(self._step - 1)

    def _finish_early(self, cause: str) -> None:
        """Mark the trial as finished at the current step, so that it is never resumed."""
        self.stop, self._early_cause = self._step, cause

    def _save_if_due(self, step: int) -> None:
        now = time.monotonic()
        interval, self._save_checked_at = now - self._save_checked_at, now
        if now + interval - self._saved_at >= self._save_every and self._objects is not None:
            saved = self._save(self._capture(), step)
            self._listener(Saved(self.number, saved, counters_in(self._records)))
            self._saved_at = self._save_checked_at = time.monotonic()

    def _loop(self, passed: dict[str, Any], caller: FrameType) -> Iterator[int]:
        if self._random_state is not None:
            if self._rows:
                self.data.load_state_dict(self._random_state[_POSITION])
            randomness.restore(self._random_state)
        may_pause = not self._job.plain and self.stop - self.start < self.total_steps
        self._unsaved = UnsavedState(passed, caller) if may_pause else None
        streams = DatasetStreams(passed if may_pause else {})
        self._loop_began = self._save_checked_at = time.monotonic()
        try:
            while self._step < self.stop:
                began = time.monotonic()
                self._step += 1
                yield self._step - 1
                streams.after_step(self._step - 1, self.start, self.stop)
                self._after_step(began)
        finally:
            self._end_loop()

    def _after_step(self, began: float) -> None:
        raise_if_interrupted()
        if self._unsaved and self._step == self.start + 1:
            self._unsaved.after_first_step()
        now = time.monotonic()
        self._fastest_step = min(self._fastest_step, now - began)
        if self._job.seconds is not None:
            mean_step = (now - self._loop_began) / (self._step - self.start)
            if now + mean_step > self._began + self._job.seconds:
                self.stop = self._step
        if self._step < self.stop:
            self._save_if_due(self._step)
            if now - self._reported_at >= 1:
                self._reported_at = now
                self._listener(Stepped(self.number, self._step, scalars(self._records)))

    def _end_loop(self) -> None:
        if self._loop_began and not self._loop_ended:
            self._loop_ended = time.monotonic()
            changed, self._unsaved = self._unsaved.changed() if self._unsaved else {}, None
            self._restarts = describe_restarts((self._random_state or {}).get(_UNSAVED, {}), changed)
            self._random_state = self._capture() | {_UNSAVED: changed}

    def _capture(self) -> dict[str, Any]:
        return randomness.capture() | ({_POSITION: self.data.state_dict()} if self._rows else {})

    def _save(self, random_state: Any, step: int) -> checkpoint.Checkpoint:
        job = self._job
        return checkpoint.save(self._objects or {}, random_state, step, plain=job.plain, folder=job.folder)


def _copy_containers(value: Any) -> Any:
    """The objective may change its parameters, as `params.pop("lr")` does, without changing the study's."""
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    return [_copy_containers(item) for item in value] if type(value) is list else value


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is no JSON data")
    return value.tolist()
