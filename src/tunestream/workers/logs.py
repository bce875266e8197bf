"""A worker's log messages, sent to the driver and shown there."""

import logging
import os
from collections.abc import Callable
from typing import NamedTuple


class LogLine(NamedTuple):
    logger: str
    level: int
    text: str


class _ForwardingHandler(logging.Handler):
    def __init__(self, send: Callable[[LogLine], None]) -> None:
        super().__init__()
        self._send, self._pid = send, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:  # A DataLoader's forked processes inherit this, and must not send.
            self._send(LogLine(record.name, record.levelno, record.getMessage()))


def driver_level() -> int:
    return logging.getLogger("tunestream").getEffectiveLevel()


def forward_to_driver(send: Callable[[LogLine], None], level: int) -> None:
    logger = logging.getLogger("tunestream")
    logger.addHandler(_ForwardingHandler(send))
    logger.setLevel(level)
    logger.propagate = False


def show_once(line: LogLine, shown: set[LogLine]) -> None:
    """Drop duplicates, since every worker logs the same warnings about the data."""
    if line not in shown:
        shown.add(line)
        logging.getLogger(line.logger).log(line.level, "%s", line.text)
