"""Run one job: call the objective, check its result and save a checkpoint. Used by every kind of worker."""

import errno
import gc
import math
import select
import signal
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tunestream.errors import InputError, TunestreamError, WorkerLost
from tunestream.search.history import State
from tunestream.store import randomness
from tunestream.store.disk import DiskFullError, disk_full_error, is_disk_full, naming_a_full_disk
from tunestream.workers.interrupts import Overdue, raise_if_interrupted
from tunestream.workers.messages import Again, Job, Listener, Outcome, Started
from tunestream.workers.trial import MisuseError, Trial
from tunestream.workers.turns import in_the_background

Objective = Callable[[Trial], Any]


def execute(objective: Objective, job: Job, listener: Listener) -> Outcome | Again:
    """Raises only what must stop the study: invalid input, a full disk, closed output, an interrupt."""
    if job.checkpoint and not job.checkpoint.is_sound():
        return Again(job.trial, is_damaged=True)
    listener(Started(job.trial))
    outcome = _call(objective, Trial(job, listener))
    if outcome.state == "failed" and "memory" in (outcome.cause or "").lower():
        gc.collect()  # Reference cycles may hold its tensors, and the next trial would run out too.
    return outcome


def run_segment(objective: Objective, trial: Trial) -> Outcome:
    """Raises what the objective raises."""
    try:
        with randomness.seeded(trial.seed):
            returned = objective(trial)
    finally:
        trial._end_loop()
        raise_if_interrupted()
    return _finish_segment(trial, _as_number(returned))


def _call(objective: Objective, trial: Trial) -> Outcome:
    try:
        return run_segment(objective, trial)
    except (InputError, WorkerLost, DiskFullError, KeyboardInterrupt, Overdue):
        raise
    except MisuseError as error:
        return _outcome(trial, "failed", cause=str(error), kind=str(error), misuse=True)
    except BaseException as error:  # A panic in Rust code, or a cancelled asyncio task, is no Exception.
        _raise_if_it_stops_the_study(error)
        # Only text is kept: the traceback's frames hold the model, and the next trial needs its memory.
        origin = traceback.extract_tb(error.__traceback__)[-1]
        kind = f"{type(error).__name__} {origin.filename}:{origin.lineno} {getattr(error, 'kind', '')}"
        frames = error.__traceback__ and error.__traceback__.tb_next
        cause = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        if isinstance(error, TunestreamError):  # As for a swept command: our frames would only hide its own.
            cause = str(error)
        if isinstance(error, SystemExit):
            cause += " (The objective called sys.exit(). It must return its score.)"
        # A lone surrogate, as from an undecodable file name, cannot be written to a UTF-8 log.
        return _outcome(trial, "failed", cause=cause.encode(errors="backslashreplace").decode(), kind=kind)


def _raise_if_it_stops_the_study(error: BaseException) -> None:
    if isinstance(error, SystemExit):  # From the program's own handler, as for a scheduler's SIGTERM.
        handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error
    # ENOSPC without a file, or in /dev/shm, is the trial's own fault: it ran out of shared memory or watches.
    if not str(getattr(error, "filename", None) or "/dev/shm").startswith("/dev/shm") and is_disk_full(error):
        raise disk_full_error(error, None) from error
    # A check may print too little to fill the buffer, and would pass.
    if getattr(error, "errno", None) in (errno.EPIPE, errno.EIO) and hasattr(select, "poll"):
        output = select.poll()
        for descriptor in (1, 2):
            output.register(descriptor, select.POLLOUT)
        if any(flags & (select.POLLERR | select.POLLHUP) for _, flags in output.poll(0)):
            raise TunestreamError(
                "The objective prints to a pipe or terminal that was closed. No trial is charged for it.\n"
                "Run the same command with its output in a file: a study with a folder goes on from here."
            ) from error


def _as_number(returned: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(returned, str | bytes):
            return float(returned.item() if hasattr(returned, "item") else returned)
    found = "nothing (None)" if returned is None else f"a {type(returned).__name__}"
    raise MisuseError(
        f"The objective returned {found}, and must return one number.\n"
        "After the loop, return the metric, and keep other values with trial.record(name=value)."
        + " For several objectives, give `direction` a dict."
        * isinstance(returned, dict)
    )


def _finish_segment(trial: Trial, value: float) -> Outcome:
    if trial._restarts:
        raise InputError(trial._restarts)
    if trial._objects is None and trial.total_steps == 1:
        trial._step = 1
    if not math.isfinite(value):
        return _outcome(trial, "diverged", cause=f"The objective returned {value}.")
    if trial._step < trial.stop:
        raise MisuseError(_describe_short_loop(trial))
    finished = trial._step >= trial.total_steps or trial._early_cause is not None
    # The verdict calls a trial that has rows once more. A black box then runs whole again.
    has_state = trial._objects or (trial._rows and trial.total_steps > 1)
    is_needless = trial._job.is_check or (finished and not has_state)
    with naming_a_full_disk(trial._job.folder):
        save = partial(trial._save, trial._random_state, trial._step)
        saved = None if is_needless else in_the_background(save)
    return _outcome(
        trial, "finished" if finished else "paused", value=value, checkpoint=saved, cause=trial._early_cause
    )


def _describe_short_loop(trial: Trial) -> str:
    loop = "`for step in trial.steps(model=model, optimizer=optimizer): ...`"
    if trial._objects is None:
        return (
            "The objective never called trial.steps(), so it cannot be paused.\n"
            f"Train inside {loop}, or pass steps=1 to tune() for a function that runs in one piece."
        )
    if trial._step == trial.start:
        return f"The objective called trial.steps() and never looped over it. Train inside {loop}."
    return (
        f"The objective left the loop over trial.steps() early: at step {trial._step - 1}, in a segment that "
        f"ends with step {trial.stop - 1}.\nLet the loop run to its end, or return float('nan') to give the "
        "trial up. If the steps are zipped with data, the data ran out: make it endless."
    )


def _outcome(trial: Trial, state: State, **details: Any) -> Outcome:
    return Outcome(
        trial.number,
        state,
        trial._step,
        records=trial._records,
        seconds=time.monotonic() - trial._began,
        loop_seconds=trial._loop_ended - trial._loop_began,
        fastest_step=trial._fastest_step if math.isfinite(trial._fastest_step) else 0.0,
        **details,
    )
