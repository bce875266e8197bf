"""The first rows of a source, which show its columns."""

from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from tunestream.config.source import Source
from tunestream.data.shards import Reader

_ENOUGH_ROWS = 32
_MOST_TABLES = 32


def first_rows(source: Source) -> tuple[list[Mapping[str, Any]], str]:
    """Filtered and transformed, and with them the source's format. A narrow filter may leave none."""
    with closing(Reader(source)) as reader:
        rows: list[Mapping[str, Any]] = []
        for records in islice(reader.in_order(2 * _ENOUGH_ROWS), _MOST_TABLES):
            rows += [row for _, row in reader.rows(records) if isinstance(row, Mapping)]
            if len(rows) >= _ENOUGH_ROWS:
                break
        return rows, reader.format
