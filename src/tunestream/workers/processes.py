"""Workers as processes of this machine."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import connection
from typing import Any

from tunestream.errors import InputError
from tunestream.workers import remote, resources
from tunestream.workers.execution import Objective
from tunestream.workers.messages import Damaged, Job, Lost, Outcome, SlotListener


class _Process:
    """A fresh interpreter: a fork breaks CUDA and OpenMP, and multiprocessing reruns the user's script."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.connection, child_end = connection.Pipe()
        self.trial: int | None = None
        self.outbox: list[bytes] = []
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
            f"from tunestream.workers.child import main; main({child_end.fileno()}, {os.getpid()})"
        )
        with child_end:
            # In a group of its own: Ctrl-C reaches the driver alone, which then ends the whole group.
            self.popen = subprocess.Popen(
                [sys.executable, "-c", code],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                process_group=0,
            )

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    def reap(self) -> str:
        """Kill the process, wait for it and describe its exit status."""
        self.kill()
        status = self.popen.wait()
        self.connection.close()
        if status >= 0:
            return f"exit status {status}"
        hint = ", as when the machine runs out of memory" if -status == signal.SIGKILL else ""
        return f"signal {-status} ({signal.strsignal(-status)}){hint}"


class ProcessWorkers:
    def __init__(self, objective: Objective, count: int, gpus: int | None = None) -> None:
        if os.name != "posix":
            raise InputError("Several local workers need Linux or macOS. Use one worker, WSL or Ray.")
        self._objective = remote.dumps(objective)
        environments = resources.environments(count, resources.usable_cores(), resources.visible_gpus(), gpus)
        self._environments = {str(slot): environment for slot, environment in enumerate(environments)}
        self._processes: dict[str, _Process] = {}
        self._closed_until = dict.fromkeys(self._environments, 0.0)
        self._shown: set[Any] = set()
        self.starting: list[str] = []

    @property
    def slots(self) -> list[str]:
        return [slot for slot, until in self._closed_until.items() if until <= time.monotonic()]

    def submit(self, slot: str, job: Job) -> None:
        pickled, is_up = remote.dumps(job), slot in self._processes
        process = self._processes[slot] if is_up else self._start(slot)
        process.trial = job.trial
        process.outbox.append(pickled)
        if is_up:
            self._send(process)

    def replace(self, slot: str, after: float = 0.0) -> None:
        self._closed_until[slot] = time.monotonic() + after
        if slot in self._processes:
            self._processes.pop(slot).reap()

    def _start(self, slot: str) -> _Process:
        process = self._processes[slot] = _Process(self._environments[slot])
        # Sent in `wait`: a large message blocks until it is read, and the others should start meanwhile.
        process.outbox = [remote.dumps((sys.argv, remote.log_level())), self._objective]
        return process

    def _send(self, process: _Process) -> None:
        with suppress(ConnectionError):  # `wait` will find it dead.
            while process.outbox:
                process.connection.send_bytes(process.outbox.pop(0))

    def wait(self, listener: SlotListener, seconds: float) -> None:
        for process in self._processes.values():
            self._send(process)
        ready = connection.wait([process.connection for process in self._processes.values()], seconds)
        for slot, process in list(self._processes.items()):
            if process.connection in ready:
                try:
                    message = process.connection.recv()
                except (EOFError, OSError):
                    self._handle_death(slot, listener)
                else:
                    self._deliver(slot, message, listener)
            # Its own children may hold the connection open after it died.
            elif not ready and process.popen.poll() is not None:
                self._handle_death(slot, listener)

    def _deliver(self, slot: str, message: Any, listener: SlotListener) -> None:
        if isinstance(message, Outcome | Damaged):
            self._processes[slot].trial = None
        if remote.is_event(message, self._shown):
            listener(slot, message)

    def _handle_death(self, slot: str, listener: SlotListener) -> None:
        process = self._processes.pop(slot)
        with suppress(subprocess.TimeoutExpired):
            process.popen.wait(5)  # It closes the connection a moment before it has an exit status.
        status = process.reap()
        if process.trial is not None:
            listener(slot, Lost(process.trial, f"Its worker process died with {status}."))

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        while self._processes:
            self._processes.popitem()[1].reap()
