"""Runs one command, and ends every process below it once the command exits or stdin closes.

Stdin closes however its owner dies. This file runs as a script, and reads the command from stdin as JSON.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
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


def _as_in_a_shell(status: int) -> int:
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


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
    while not select.select([0], [], [], 0.01)[0]:
        ended, status = os.waitpid(-1, os.WNOHANG)  # An orphan that it has adopted, or the command.
        if ended == command.pid:
            return _as_in_a_shell(status)
    return 1


if __name__ == "__main__":
    # Two keepers, so that either may be killed: Ray kills the direct children of a worker that it stops.
    _adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _status = _as_in_a_shell(os.waitpid(_inner, 0)[1]) if (_inner := os.fork()) else _keep()
    _end_descendants()
    os._exit(_status)
