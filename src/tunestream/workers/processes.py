"""Workers as processes of this machine."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing import connection
from typing import Any

from tunestream.errors import InputError
from tunestream.workers import remote, resources
from tunestream.workers.execution import Objective
from tunestream.workers.messages import DIED, Again, Job, Outcome, SlotListener


class _Process:
    """A fresh interpreter: a fork breaks CUDA and OpenMP, and multiprocessing reruns the user's script."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.connection, child_end = connection.Pipe()
        self.trials: set[int] = set()
        self.has_objective = False
        code = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
            f"from {__name__} import serve; serve({child_end.fileno()}, {os.getpid()})"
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

    def kill(self) -> int:
        """Returns its exit status."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.connection.close()
        return self.popen.wait()


class ProcessWorkers:
    is_inline = False

    def __init__(self, objective: Objective, count: int, gpus: int | None = None) -> None:
        if os.name != "posix":
            raise InputError("Several local workers need Linux or macOS. Use one worker, WSL or Ray.")
        self._objective = remote.dumps(objective)
        environments = resources.environments(count, resources.usable_cores(), resources.visible_gpus(), gpus)
        self._environments = {str(slot): environment for slot, environment in enumerate(environments)}
        self._processes: dict[str, _Process] = {}
        self._shown: set[Any] = set()
        self.slots, self.starting = list(self._environments), list[str]()

    def submit(self, slot: str, job: Job) -> None:
        # All at once, since a large message blocks until its process is up.
        for missing in self._environments.keys() - self._processes.keys():
            self._processes[missing] = _Process(self._environments[missing])
        process = self._processes[slot]
        with suppress(ConnectionError):  # `wait` will find it dead.
            if not process.has_objective:
                process.connection.send((sys.argv, remote.log_level(), self._objective))
            process.connection.send_bytes(remote.dumps(job))
        process.trials.add(job.trial)
        process.has_objective = True

    def replace(self, slot: str) -> None:
        if slot in self._processes:
            self._processes.pop(slot).kill()

    def wait(self, listener: SlotListener, seconds: float) -> None:
        ready = connection.wait([process.connection for process in self._processes.values()], seconds)
        for slot, process in list(self._processes.items()):
            # Its own children may hold the connection open after it died.
            messages = [] if ready or process.popen.poll() is None else self._bury(slot)
            if process.connection in ready:
                try:
                    messages = [process.connection.recv()]
                except (EOFError, OSError):
                    messages = self._bury(slot)
            for message in messages:
                if isinstance(message, Outcome | Again):
                    process.trials.discard(message.trial)
                if remote.is_event(message, self._shown):
                    listener(slot, message)

    def _bury(self, slot: str) -> list[Outcome]:
        """The outcomes of a dead worker's jobs."""
        process = self._processes.pop(slot)
        with suppress(subprocess.TimeoutExpired):
            process.popen.wait(5)  # It closes the connection a moment before it has an exit status.
        cause = f"Its worker process {describe_exit(process.kill())}."
        return [Outcome(trial, "failed", 0, cause=cause, kind=DIED) for trial in sorted(process.trials)]

    def close(self) -> None:
        for slot in self.slots:
            self.replace(slot)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when the machine runs out of memory" if -status == signal.SIGKILL else ""
    return f"died of signal {-status} ({signal.strsignal(-status)}){hint}"


def serve(socket: int, parent: int) -> None:
    """The main loop of a worker process."""
    os.set_inheritable(socket, False)
    driver, lock = connection.Connection(socket), threading.Lock()

    def exit_with_parent() -> None:
        """A driver that gets SIGKILL cannot stop its workers."""
        while os.getppid() == parent:
            time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)

    def send(message: Any) -> None:
        with suppress(OSError):
            sys.stdout.flush()  # The driver kills its workers when the study ends.
        with lock:
            driver.send_bytes(remote.dumps(message))

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        sys.argv[:], level, objective = driver.recv()
        runner = remote.Runner(send, level)
        if error := runner.load(objective):
            while driver.recv_bytes():
                send(error)
        runner.serve(lambda waits: driver.recv_bytes() if waits or driver.poll() else None)
    os.killpg(0, signal.SIGKILL)
