"""What workers in other processes share: pickled objectives and jobs go out, events and errors come back."""

import logging
import os
import pickle
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

from tunestream.errors import InputError, TunestreamError, WorkerLost
from tunestream.workers.execution import execute
from tunestream.workers.turns import Turns


class _LogLine(NamedTuple):
    logger: str
    level: int
    text: str


def dumps(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]
    except Exception as error:
        raise InputError(
            f"Cannot send the objective or its parameters to other processes: {error}.\n"
            "Create what cannot be pickled (an open file, a lock, a generator) inside the objective, "
            "or run with one worker."
        ) from error


def log_level() -> int:
    return logging.getLogger("tunestream").getEffectiveLevel()


def is_event(message: object, shown: set[Any]) -> bool:
    """In the driver: raise an error, or show a log line once, since all workers warn of the same data."""
    if isinstance(message, BaseException):
        raise message
    if isinstance(message, _LogLine) and message not in shown:
        shown.add(message)
        logging.getLogger(message.logger).log(message.level, "%s", message.text)
    return not isinstance(message, _LogLine)


class Runner(logging.Handler):
    """In the worker: loads the objective and runs its jobs. Events and log lines go to `send`."""

    def __init__(self, send: Callable[[Any], None], level: int) -> None:
        super().__init__()
        self._send, self._pid = send, os.getpid()
        logger = logging.getLogger("tunestream")
        logger.addHandler(self)
        logger.setLevel(level)
        logger.propagate = False

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:  # A DataLoader's forked processes inherit this, and must not send.
            self._send(_LogLine(record.name, record.levelno, record.getMessage()))

    def load(self, pickled: bytes) -> InputError | None:
        try:
            self.objective = pickle.loads(pickled)
        except Exception as error:
            return InputError(
                f"A worker could not load the objective: {type(error).__name__}: {error}.\n"
                "Every worker needs the modules and packages that the objective uses."
            )
        return None

    def serve(self, receive: Callable[[bool], bytes | None]) -> None:
        """Run jobs for ever. `receive` gives the next one, and is told whether to wait for it."""
        turns = Turns()
        while True:
            while pickled := receive(not turns):
                self._reporting(partial(self._start, turns, pickled))
            self._reporting(turns.round)

    def _start(self, turns: Turns, pickled: bytes) -> None:
        job = pickle.loads(pickled)
        turns.start(lambda: self._send(execute(self.objective, job, self._send)), takes_turns=job.takes_turns)

    def _reporting(self, work: Callable[[], None]) -> None:
        """Send the error that stops the study, if there is one."""
        try:
            work()
        except WorkerLost as error:
            logging.getLogger("tunestream").warning("%s", str(error).partition("\n")[0])
            os._exit(1)
        except TunestreamError as error:
            self._send(error)
        except Exception:
            self._send(TunestreamError(f"A worker stopped:\n{traceback.format_exc()}"))
