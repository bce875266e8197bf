"""The program of a local worker process: `python -m tunestream.workers.child SOCKET PARENT`."""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from tunestream.workers import relay, transfer


def _end_with(parent: int) -> None:
    """A driver that was killed outright can't stop its workers, so they watch for that."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def serve(connection: Connection) -> None:
    sys.path[:], sys.argv[:], level = connection.recv()
    packed = connection.recv_bytes()
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock:
            connection.send(message)

    relay.send_logs(send, level)
    try:
        objective = transfer.unpack_objective(packed)
    except Exception as error:
        send(transfer.portable(error))
        return
    del packed
    while True:
        ending = transfer.answer(objective, connection.recv_bytes(), send)
        sys.stdout.flush()  # The driver kills its workers when the study ends.
        send(ending)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=(int(sys.argv[2]),), daemon=True).start()
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)
