"""What to tell a user whose columns fit no shape."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames
from tunestream.errors import InputError, suggest
from tunestream.text.examples import ExampleKind
from tunestream.text.remarks import as_flags
from tunestream.text.shapes.detection import TEMPLATE_KEYS, Detector
from tunestream.text.shapes.fields import Record, Template, column_of, leaves_of, reach
from tunestream.text.shapes.items import Unusable
from tunestream.text.shapes.layout import ChatLayout, Layout
from tunestream.text.shapes.messages import messages_in
from tunestream.urls import redact

_MOST_LISTED = 40
_PARTS = {
    ExampleKind.COMPLETION: {"prompt": usual.PROMPT, "completion": usual.COMPLETION},
    ExampleKind.PREFERENCE: {"prompt": usual.PROMPT, "chosen": usual.CHOSEN, "rejected": usual.REJECTED},
    ExampleKind.LABELLED: {"text": usual.LABELLED_TEXT, "label": usual.ANY_LABEL},
}


class UnknownShape(InputError):
    def __init__(self, message: str, guesses: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.guesses = guesses or {}
        """The source's keys that would name its columns, as far as they can be guessed."""


def for_source(
    source: Source, kind: ExampleKind, records: list[Record], columns: ColumnNames
) -> UnknownShape:
    listed = _listed(columns.names)
    if columns.hold_one_message():
        joining = columns.find([*usual.CONVERSATION, "id"]) or "COLUMN"
        return UnknownShape(
            f"{_place(source)}: each row is one message, with the columns {listed}.\n"
            f"Name the column that joins them, as conversation: {joining} under the source in a study file, "
            f"or here: {shlex.quote(f'data.conversation={joining}')}",
            {"conversation": joining},
        )
    if kind == ExampleKind.PREFERENCE and not columns.find([*usual.CHOSEN, *usual.REJECTED]):
        single = Detector(source, columns.names).layout(ExampleKind.COMPLETION)
        is_rated = isinstance(single, ChatLayout) and single.ratings and single.ratings.columns
        if is_rated or (isinstance(single, ChatLayout) and single.opening.messages):
            rated = " Those rated as bad are then left out." if is_rated else ""
            return UnknownShape(
                f"{_place(source)}: dpo needs two answers to each prompt, but {listed} hold one.\n"
                f"To train on those, use --task sft.{rated}"
            )
    found = {key: getattr(source, key) or _braced(columns.find(names)) for key, names in _PARTS[kind].items()}
    paths = [path for path in _text_paths(records[0]) if not usual.is_bookkeeping(path)]
    spare = [f"{{{path}}}" for path in paths if _braced(path) not in found.values()]
    if kind == ExampleKind.LABELLED and not found["label"] and len(spare) > (not found["text"]):
        spare.sort(key=lambda path: -len({_value(row, path[1:-1]) for row in records}))
        del spare[not found["text"] : -1]  # A text has the most values, and a label the fewest.
    missing = [key for key, template in found.items() if template is None]
    guesses = {key: template or (spare.pop(0) if spare else "{COLUMN}") for key, template in found.items()}
    fault = f"{_place(source)}: no {' or '.join(missing or found)} column among {listed}."
    is_sft, plain = kind == ExampleKind.COMPLETION, as_flags({"text": next(iter(guesses.values()))})
    if "{COLUMN}" in guesses.values():
        fix = f"Add the {missing[-1]} to each row" + (f", or train on plain text: {plain}" if is_sft else ".")
        return UnknownShape(f"{fault}\n{fix}", guesses)
    others = f"\nOr train on plain text: {plain}" if is_sft else ""
    if is_sft and len(columns.names) == 2 and "column2" not in columns.names:
        others += _if_headless(source)
    return UnknownShape(f"{fault}\nName them: {as_flags(guesses)}{others}", guesses)


def for_ranking(source: Source, name: str) -> UnknownShape:
    better = {"completion": f"{{{name}[0]}}"}
    return UnknownShape(
        f'{_place(source)}: "{name}" holds lists of two answers, as a ranking does.\n'
        f"To train on the first: {as_flags(better)}\nOn both as a pair: --task dpo\n"
        f"On the list as JSON: {as_flags({'completion': f'{{{name}}}'})}",
        better,
    )


def _value(row: Record, path: str) -> str:
    return str(reach(row, path)) if _has(row, path) else ""


def _if_headless(source: Source) -> str:
    """Short values in a table's first row look like names, and the flags would then lose that row."""
    is_table = re.search(r"\.(csv|tsv|xlsx?)\b", source.path or "", re.IGNORECASE)
    hint = '\nIf those are values, and there is no header: --prompt "{column1}" --completion "{column2}"'
    return hint if is_table and "header" not in source.load else ""


def for_row(row: Record, description: str) -> str:
    filled = [name for name, value in row.items() if value is not None]
    return f"it has only {_listed(filled)}, where other rows have {description}" if filled else "it is empty"


def names_no_chat(layout: Layout, source: Source, records: list[Record]) -> bool:
    """Whether a lone `prompt` was taken for a column of messages, and is not one."""
    field = layout.opening.messages if isinstance(layout, ChatLayout) and source.prompt else None
    if not isinstance(field, Template):
        return False
    return not any(messages_in(field(row)) for row in records if _has(row, field.paths[0]))


def check_templates(source: Source, records: list[Record], columns: ColumnNames) -> None:
    """A path that no row has is a slip in the template, not a run of bad rows."""
    if source.conversation:
        records = [{**row["messages"][0], **row} if row.get("messages") else row for row in records]
        columns = ColumnNames(dict.fromkeys(name for row in records for name in row))
    for key in (*TEMPLATE_KEYS, "group"):
        if (text := getattr(source, key)) is None:
            continue
        paths = Template(text, columns).paths or ([text] if key == "group" else [])
        for path in paths:
            if not any(_has(row, path) for row in records):
                inside = column_of(path, columns) is not None
                known = list(_text_paths(records[0])) if inside else list(map(str, columns.names))
                raise InputError(
                    f'{_place(source)}: {key} asks for "{{{path}}}", but the columns are '
                    f"{_listed(columns.names)}.\n{suggest(path, known[:_MOST_LISTED])} "
                    "For a brace that is meant as text, write {{ or }}."
                )


def _has(row: Record, path: str) -> bool:
    try:
        reach(row, path)
    except Unusable:
        return False
    return True


def _text_paths(row: Record) -> list[str]:
    """The paths to a row's values, with those that hold words ahead of ids and numbers."""
    leaves = [leaf for name, value in row.items() for leaf in leaves_of(str(name), value, depth=3)]
    return [path for path, value in sorted(leaves, key=lambda leaf: not _holds_words(leaf[1]))]


def _holds_words(value: Any) -> bool:
    return isinstance(value, str) and " " in value


def _braced(path: str | None) -> str | None:
    return None if path is None else f"{{{path}}}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f'"{str(name)[:80]}"' for name in names[:_MOST_LISTED]) + more


def _place(source: Source) -> str:
    return redact(source.path) if source.path else source.name
