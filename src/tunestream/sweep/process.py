"""A running command with all the processes that it starts."""

import codecs
import fcntl
import json
import os
import selectors
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tunestream.sweep.command import Invocation

_LOCK = ".running"


class ProcessTree:
    def __init__(self, invocation: Invocation, trials: Path) -> None:
        with (trials / _LOCK).open("a+") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)  # The keeper holds it until the last process has gone.
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("keeper.py")],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        assert self._keeper.stdin and self._keeper.stdout and self._keeper.stderr
        self._lifeline, self._pipes = self._keeper.stdin, (self._keeper.stdout, self._keeper.stderr)
        self._selector = selectors.DefaultSelector()
        for number, pipe in enumerate(self._pipes):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            self._selector.register(pipe, selectors.EVENT_READ, (number, decoder))
        variables = {"PYTHONUNBUFFERED": "1"} | invocation.variables
        self._lifeline.write(f"{json.dumps([invocation.arguments, variables, invocation.cwd])}\n".encode())
        self.status: int | None = None
        """Its exit status, once all of its output has been read."""

    def read(self, seconds: float) -> Iterator[tuple[int, str]]:
        """What stdout (0) and stderr (1) have to give, waiting so long for it."""
        has_ended = self._keeper.poll() is not None
        ready = self._selector.select(0 if has_ended else seconds)
        for key, _ in ready:
            number, decoder = key.data
            if chunk := os.read(key.fd, 1 << 16):
                yield number, decoder.decode(chunk)
            else:
                self._selector.unregister(key.fileobj)
        if not self._selector.get_map() or (has_ended and not ready):
            self.status = self._keeper.wait()

    def end(self) -> None:
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):  # A process that hangs in a driver can't be killed.
            self._keeper.wait(60)
        self._selector.close()
        for pipe in self._pipes:
            pipe.close()


def wait_for_all(trials: Path) -> None:
    """The commands of a worker or a driver that was killed take a moment to end."""
    if (trials / _LOCK).exists():
        with suppress(Timeout), FileLock(trials / _LOCK, timeout=10):
            pass
