"""Runs one command, and ends every process below it once the command exits or stdin closes.

Stdin closes however its owner dies. This file runs as a script, and reads the command from stdin as JSON.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

_GRACE = 1.0
"""Seconds between SIGTERM, which `docker run` and `srun` pass on, and SIGKILL."""
_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _end_descendants() -> None:
    if not _has_children():
        return
    import psutil

    deadline, asked = time.monotonic() + _GRACE, set()
    while _has_children():
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process not in asked:
                    asked.add(process)
                    process.terminate()
                    process.resume()
                elif time.monotonic() > deadline:
                    process.kill()
        time.sleep(0.005)


def _wait(child: int) -> int:
    """Its exit status, as a shell gives it."""
    while (ended := os.wait())[0] != child:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _keep() -> int:
    _adopt_orphans()
    arguments, variables, folder = json.loads(sys.stdin.readline() or sys.exit())
    try:
        command = subprocess.Popen(
            arguments, env=os.environ | variables, cwd=folder, stdin=subprocess.DEVNULL, process_group=0
        )
    except (OSError, ValueError) as error:
        print(f"Cannot run {arguments[0]}: {error}", file=sys.stderr, flush=True)
        return 127
    statuses, over = [], threading.Event()

    def wait_for_the_command() -> None:
        with suppress(ChildProcessError):
            statuses.append(_wait(command.pid))
        over.set()

    def wait_for_the_owner() -> None:
        os.read(0, 1)
        over.set()

    for watch in (wait_for_the_command, wait_for_the_owner):
        threading.Thread(target=watch, daemon=True).start()
    over.wait()
    _end_descendants()
    return statuses[0] if statuses else 1


if __name__ == "__main__":
    # Two keepers, so that either may be killed: Ray kills the direct children of a worker that it stops.
    _adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _status = _wait(_inner) if (_inner := os.fork()) else _keep()
    _end_descendants()
    os._exit(_status)
