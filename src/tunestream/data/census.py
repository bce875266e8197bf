"""What no sample can tell of a source: whether it ends, its size, and all of its classes."""

import logging
import math
import time
from contextlib import closing
from typing import NamedTuple, Self

from tunestream.config.study import Study
from tunestream.data.encoded_source import EncodedSource

logger = logging.getLogger("tunestream")

MOST_ROWS, MOST_BYTES = 2_000_000, 1 << 30
"""A source of unknown size that goes on past either counts as endless."""
_SHARE_OF_A_TIME_BUDGET = 0.1


class Census(NamedTuple):
    """How far a new study reads its training sources beyond their samples."""

    seconds: float = 0
    """For finding the end of a source of unknown size. One that ends is saved, and shuffled as a file is."""
    sizes: bool = False
    """Whether to count a streamed file, whose stored size says little of its rows."""
    classes: bool = False

    @classmethod
    def of(cls, study: Study, *, classifies: bool) -> Self:
        is_timed, in_epochs = study.budget.unit == "seconds", study.is_counted_in_epochs
        seconds = _SHARE_OF_A_TIME_BUDGET * study.budget.amount if is_timed else math.inf
        return cls(seconds if in_epochs or classifies else 0, in_epochs and not is_timed, classifies)


def has_an_end(source: EncodedSource, seconds: float) -> bool:
    logger.info(f"Reading {source.name} to its end. If it has none, give train.length in tokens.")
    deadline, rows, size = time.monotonic() + seconds, 0, 0
    with closing(source.reader.origin.in_order()) as tables:
        for table in tables:
            rows, size = rows + len(table), size + table.nbytes
            if rows > MOST_ROWS or size > MOST_BYTES or time.monotonic() > deadline:
                return False
    return True
