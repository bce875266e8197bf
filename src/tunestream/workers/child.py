"""The main loop of a local worker process."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tunestream.workers.remote import Runner, dumps


def _exit_with_parent(parent: int) -> None:
    """A driver that gets SIGKILL cannot stop its workers, so each worker polls for its parent's death."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock:
            connection.send_bytes(dumps(message))

    sys.argv[:], level = connection.recv()
    runner = Runner(send, level)
    if error := runner.load(connection.recv_bytes()):
        send(error)
        return
    while True:
        result = runner.run(connection.recv_bytes())
        with suppress(OSError):
            sys.stdout.flush()  # The driver kills its workers when the study ends.
        send(result)


def main(socket: int, parent: int) -> None:
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    os.set_inheritable(socket, False)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(socket))
    os.killpg(0, signal.SIGKILL)
