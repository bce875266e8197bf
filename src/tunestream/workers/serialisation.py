"""Pickle objectives and jobs for other processes, and make their errors safe to send back."""

import pickle
import traceback

import cloudpickle

from tunestream.errors import InputError, TunestreamError
from tunestream.workers.execution import Objective, execute
from tunestream.workers.messages import Event, Job, Listener


def dumps(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(
            f"Cannot send the objective or its parameters to other processes: {error}.\n"
            "Create what cannot be pickled (an open file, a lock, a generator) inside the objective, "
            "or run with one worker."
        ) from error


def load_objective(pickled: bytes) -> Objective:
    try:
        return pickle.loads(pickled)  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(
            f"A worker could not load the objective: {type(error).__name__}: {error}.\n"
            "Every worker needs the modules and packages that the objective uses."
        ) from error


def picklable_error(error: BaseException) -> TunestreamError:
    if isinstance(error, TunestreamError):
        return (InputError if isinstance(error, InputError) else TunestreamError)(str(error))
    return TunestreamError(f"A worker stopped:\n{''.join(traceback.format_exception(error))}")


def run_job(objective: Objective, pickled_job: bytes, listener: Listener) -> Event | TunestreamError:
    try:
        job: Job = pickle.loads(pickled_job)
        return execute(objective, job, listener)
    except Exception as error:
        return picklable_error(error)
