"""One row for each message, joined into one row for each conversation."""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from tunestream.config.source import Source
from tunestream.data.columns import conversation_column, turn_column
from tunestream.data.reading.loaders import Tables
from tunestream.data.reading.records import rows_of
from tunestream.data.rows import BadRow, Row
from tunestream.errors import InputError, suggest

KEY = "conversation"
"""The column of records by which a shard keeps the messages of a conversation together."""

Placed = tuple[int, Row]


def evident_column(source: Source, first: Callable[[], pa.Table | None]) -> str | None:
    """The column that joins messages, where the stored columns leave no doubt that there is one."""
    templates = source.prompt, source.completion, source.chosen, source.text, source.label
    if any(templates) or source.transform or (table := first()) is None:
        return None
    rows = (row for record in rows_of(table.slice(0, 16)) for row in record if isinstance(row, Mapping))
    return conversation_column(list(next(rows, ())))


def keyed(tables: Tables, column: str, source: str) -> Tables:
    for table in tables:
        rows = [record[0] if record else None for record in rows_of(table)]
        good = [row for row in rows if isinstance(row, Mapping)]
        if len(good) > 1 and not any(_name_in(row, column) in row for row in good):
            advice = suggest(column, dict.fromkeys(str(name) for row in good for name in row))
            raise InputError(f'{source} has no column "{column}" to join conversations by. {advice}')
        keys = [_key(row, column) if isinstance(row, Mapping) else None for row in rows]
        yield table.append_column(KEY, pa.array(keys, pa.large_string()))


def joined(rows: list[Placed], column: str, step: Callable[[int, Row], Row]) -> list[Placed]:
    """Each conversation at the place of its first message. `step` filters and transforms a message."""
    found: list[Placed] = []
    conversations: dict[str, list[tuple[int, Mapping[str, Any]]]] = {}
    for place, row in rows:
        if not isinstance(row, Mapping):
            found.append((place, row))
        elif (key := _key(row, column)) is None:
            found.append((place, BadRow(f'its "{column}" is empty')))
        else:
            conversations.setdefault(key, []).append((place, row))
    for stored in conversations.values():
        place, first = stored[0]
        name = first[_name_in(first, column)]
        messages = [message for each in _in_turn(stored) if (message := step(*each)) is not None]
        found.append((place, {column: name, "messages": messages} if messages else None))
    return sorted(found, key=lambda placed: placed[0])


def _name_in(row: Mapping[str, Any], column: str) -> str:
    if column in row:
        return column
    return next((name for name in row if str(name).strip().lower() == column.strip().lower()), column)


def _key(row: Mapping[str, Any], column: str) -> str | None:
    value = row.get(_name_in(row, column))
    return None if value in (None, "") else str(value).strip()


def _in_turn(messages: list[tuple[int, Mapping[str, Any]]]) -> list[tuple[int, Mapping[str, Any]]]:
    """By their numbers where they have some, since a database exports rows in any order."""
    if (column := turn_column(messages[0][1])) is None:
        return messages
    try:
        return sorted(messages, key=lambda message: float(message[1][column]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return messages
