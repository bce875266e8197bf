"""Workers as processes of this machine."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import connection
from typing import Any

from tunestream.errors import InputError, TunestreamError
from tunestream.workers import relay, shares, transfer
from tunestream.workers.execution import Objective
from tunestream.workers.messages import Damaged, Job, Listener, Lost, Outcome


class _Process:
    """A fresh interpreter: a fork breaks CUDA and OpenMP, and multiprocessing reruns the user's script."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.connection, theirs = connection.Pipe()
        self.trial: int | None = None
        self.unsent: list[bytes] = []
        with theirs:
            # In a group of its own: Ctrl-C reaches the driver alone, which then ends the whole group.
            self.popen = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "tunestream.workers.child",
                    str(theirs.fileno()),
                    str(os.getpid()),
                ],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def end(self) -> str:
        """How it ended, in words."""
        self.kill()
        status = self.popen.wait()
        self.connection.close()
        if status >= 0:
            return f"exit status {status}"
        hint = ", as when the machine runs out of memory" if -status == signal.SIGKILL else ""
        return f"signal {-status} ({signal.strsignal(-status)}){hint}"


class ProcessWorkers:
    def __init__(self, objective: Objective, count: int) -> None:
        if os.name != "posix":
            raise InputError("Several local workers need Linux or macOS. Use one worker, WSL or Ray.")
        self.capacity = count
        self._objective = transfer.pack(objective)
        # The folder that holds this package, for a driver that found it through a changed sys.path.
        home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        path = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home]))}
        found = shares.environments(count, shares.usable_cores(), shares.visible_gpus())
        self._environments = [
            environment | (path if "-packages" not in home else {}) for environment in found
        ]
        self._processes: dict[int, _Process] = {}
        self._shown: set[relay.LogLine] = set()

    def submit(self, job: Job) -> None:
        packed = transfer.pack(job)
        idle = [process for process in self._processes.values() if process.trial is None]
        process = idle[0] if idle else self._start()
        process.trial = job.trial
        process.unsent.append(packed)
        if idle:
            self._send(process)

    def _start(self) -> _Process:
        slot = min(set(range(self.capacity)) - self._processes.keys())
        process = self._processes[slot] = _Process(self._environments[slot])
        # Sent in `wait`: a large message blocks until it is read, and the others should start meanwhile.
        process.unsent = [transfer.pack((sys.path, sys.argv, relay.driver_level())), self._objective]
        return process

    def _send(self, process: _Process) -> None:
        with suppress(ConnectionError):  # `wait` will find it dead.
            while process.unsent:
                process.connection.send_bytes(process.unsent.pop(0))

    def wait(self, listener: Listener, seconds: float) -> None:
        for process in self._processes.values():
            self._send(process)
        ready = connection.wait([process.connection for process in self._processes.values()], seconds)
        for slot, process in list(self._processes.items()):
            if process.connection in ready:
                try:
                    message = process.connection.recv()
                except (EOFError, OSError):
                    self._bury(slot, listener)
                else:
                    self._deliver(process, message, listener)
            # Its own children may hold the connection open after it died.
            elif not ready and process.popen.poll() is not None:
                self._bury(slot, listener)

    def _deliver(self, process: _Process, message: Any, listener: Listener) -> None:
        if isinstance(message, TunestreamError):
            raise message
        if isinstance(message, relay.LogLine):
            relay.show_once(message, self._shown)
            return
        if isinstance(message, Outcome | Damaged):
            process.trial = None
        listener(message)

    def _bury(self, slot: int, listener: Listener) -> None:
        process = self._processes.pop(slot)
        with suppress(subprocess.TimeoutExpired):
            process.popen.wait(5)  # It closes the connection a moment before it has an exit status.
        ending = process.end()
        if process.trial is not None:
            listener(Lost(process.trial, f"Its worker process died with {ending}."))

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        while self._processes:
            self._processes.popitem()[1].end()
