"""One row for each message, joined into one row for each conversation."""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from tunestream.config.source import Source
from tunestream.data.columns import conversation_column, turn_column
from tunestream.data.reading.limits import ROW_BYTES, ROW_TOO_LONG
from tunestream.data.reading.records import Placed, Tables, rows_of
from tunestream.data.rows import BadRow, Row
from tunestream.errors import InputError, suggest

KEY = "conversation"
"""The column of records by which a shard keeps the messages of a conversation together."""


def evident_column(source: Source, first: Callable[[], pa.Table | None]) -> str | None:
    """The column that joins messages, where the stored columns leave no doubt that there is one."""
    templates = source.prompt, source.completion, source.chosen, source.text, source.label
    if any(templates) or source.transform or (table := first()) is None:
        return None
    rows = (row for _, row in rows_of(table.slice(0, 16)) if isinstance(row, Mapping))
    return conversation_column(list(next(rows, ())))


def keyed(tables: Tables, column: str, source: str) -> Tables:
    for table in tables:
        good = {place: row for place, row in rows_of(table) if isinstance(row, Mapping)}
        if len(good) > 1 and not any(_name_in(row, column) in row for row in good.values()):
            advice = suggest(column, dict.fromkeys(str(name) for row in good.values() for name in row))
            raise InputError(f'{source} has no column "{column}" to join conversations by. {advice}')
        keys = [_key(good.get(place, {}), column) for place in table["place"].to_pylist()]
        yield table.append_column(KEY, pa.array(keys, pa.large_string()))


def without_the_last(
    held: list[pa.Table], locate: Callable[[int], str]
) -> tuple[list[pa.Table], list[pa.Table]]:
    """A stream's records without their last conversation, which may go on; and that one's."""
    if KEY not in held[0].column_names:
        return held, []
    starts: dict[str, int] = {}
    for table in held:
        for key, place in zip(table[KEY].to_pylist(), table["place"].to_pylist(), strict=True):
            if key is not None and starts.setdefault(key, place) != place and key != next(reversed(starts)):
                raise InputError(
                    f'{locate(place)}: the conversation "{key}" goes on after another. In a source that is '
                    "streamed its rows must be adjacent: sort by their conversation."
                )
    start = next(reversed(starts.values()), 1 << 62)
    before = [table.filter(table["place"].to_numpy() < start) for table in held]
    rest = [table.filter(table["place"].to_numpy() >= start) for table in held]
    if sum(table.nbytes for table in rest) > ROW_BYTES:
        raise InputError(f"{locate(start)}: {ROW_TOO_LONG}. Check the source's `conversation`.")
    return list(filter(len, before)), list(filter(len, rest))


def joined(rows: Placed, column: str, step: Callable[[int, Row], Row]) -> Placed:
    """Each conversation at the place of its first message. `step` filters and transforms a message."""
    found: Placed = []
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
