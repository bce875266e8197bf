"""What to tell a user whose columns fit no shape."""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.errors import InputError, suggest
from tunestream.text.examples import ExampleKind
from tunestream.text.shapes.fields import Record, columns_of, peek
from tunestream.urls import redact

_MOST_LISTED = 40
_PARTS = {
    ExampleKind.COMPLETION: {"prompt": usual.PROMPT, "completion": usual.COMPLETION},
    ExampleKind.PREFERENCE: {"prompt": usual.PROMPT, "chosen": usual.CHOSEN, "rejected": usual.REJECTED},
    ExampleKind.LABELLED: {"text": usual.LABELLED_TEXT, "label": usual.ANY_LABEL},
}


class UnknownShape(InputError):
    def __init__(self, source: Source, message: str, guesses: Mapping[str, str] | None = None) -> None:
        super().__init__(f"{place(source)}: {message}")
        self.guesses = guesses or {}
        """The source's keys that would name its columns, as far as they can be guessed."""


def for_source(source: Source, kind: ExampleKind, records: list[Record]) -> UnknownShape:
    columns = columns_of(records)
    if columns.hold_one_message():
        joining = columns.find([*usual.CONVERSATION, "id"]) or "COLUMN"
        message = (
            f"each row is one message, with the columns {listed(columns.names)}.\n"
            f"Name the column that joins them, as conversation: {joining} under the source in a study file, "
            f"or here: {shlex.quote(f'data.conversation={joining}')}"
        )
        return UnknownShape(source, message, {"conversation": joining})
    names = {key: columns.find(known) for key, known in _PARTS[kind].items()}
    found = {key: getattr(source, key) or (name and f"{{{name}}}") for key, name in names.items()}
    spare = [f"{{{p}}}" for p in text_paths(records[0]) if not usual.is_bookkeeping(p)]
    spare = [template for template in spare if template not in found.values()]
    guesses = {key: text or (spare.pop(0) if spare else "{COLUMN}") for key, text in found.items()}
    missing = " or ".join([key for key, text in found.items() if not text] or found)
    lines = [f"no {missing} column among {listed(columns.names)}."]
    if kind == ExampleKind.PREFERENCE and columns.find([*usual.COMPLETION, *usual.MESSAGES]):
        lines += ["Where each prompt has only one answer, use --task sft."]
    lines += [f"Name the columns, as in: {as_flags(guesses)}"]
    if kind == ExampleKind.COMPLETION:
        lines += [f"Or train on plain text: {as_flags({'text': guesses['prompt']})}"]
    if len(columns.names) == 2:  # Short values in a first row look like names, and that row would be lost.
        lines += ["In a table with no header, the columns are {column1} and {column2}."]
    return UnknownShape(source, "\n".join(lines), guesses)


def check_paths(source: Source, key: str, paths: Iterable[str], records: list[Record]) -> None:
    """A path that no row has is a slip in the template, not a run of bad rows."""
    for path in paths:
        if all(peek(row, path, default=...) is ... for row in records):
            raise InputError(
                f'{place(source)}: {key} asks for "{{{path}}}", but the columns are '
                f"{listed(columns_of(records).names)}.\n"
                f"{suggest(path, text_paths(records[0]))} "
                "For a brace that is meant as text, write {{ or }}."
            )


def as_flags(templates: Mapping[str, str]) -> str:
    """Quoted for a shell, since the names of columns are the user's text."""
    return " ".join(
        f"--{key.replace('_', '-')} " + (shlex.quote(text) if set(text) & set('$`"\\!') else f'"{text}"')
        for key, text in templates.items()
    )


def text_paths(row: Record) -> list[str]:
    """The paths to a row's values, with those that hold words ahead of ids and numbers."""
    leaves = dict(leaf for name, value in row.items() for leaf in _leaves(str(name), value, depth=3))
    return sorted(leaves, key=lambda path: not (isinstance(leaves[path], str) and " " in leaves[path]))


def _leaves(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if depth and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(f"{path}.{key}", item, depth - 1)
    elif depth and isinstance(value, list) and value:
        yield from _leaves(f"{path}[0]", value[0], depth - 1)
    else:
        yield path, value


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f'"{str(name)[:80]}"' for name in names[:_MOST_LISTED]) + more


def place(source: Source) -> str:
    return redact(source.path) if source.path else source.name
