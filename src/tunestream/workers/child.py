"""The entry point of a local worker process: `python -m tunestream.workers.child SOCKET PARENT`."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tunestream.workers import logs, serialisation


def _exit_with_parent(parent: int) -> None:
    """A driver that gets SIGKILL cannot stop its workers, so each worker polls for its parent's death."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def serve(connection: Connection) -> None:
    sys.path[:], sys.argv[:], level = connection.recv()
    pickled = connection.recv_bytes()
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock:
            connection.send(message)

    logs.forward_to_driver(send, level)
    try:
        objective = serialisation.load_objective(pickled)
    except Exception as error:
        send(serialisation.picklable_error(error))
        return
    del pickled
    while True:
        result = serialisation.run_job(objective, connection.recv_bytes(), send)
        with suppress(OSError):
            sys.stdout.flush()  # The driver kills its workers when the study ends.
        send(result)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)
