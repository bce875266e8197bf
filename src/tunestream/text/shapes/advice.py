"""What to tell a user whose columns fit no shape."""

import re
import shlex
from collections.abc import Mapping

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.errors import InputError, suggest
from tunestream.text.examples import ExampleKind
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.text.shapes.fields import Record, Template, column_of, columns_of, leaves_of, peek
from tunestream.text.shapes.layout import Layout
from tunestream.urls import redact

_MOST_LISTED = 40
_PARTS = {
    ExampleKind.COMPLETION: {"prompt": usual.PROMPT, "completion": usual.COMPLETION},
    ExampleKind.PREFERENCE: {"prompt": usual.PROMPT, "chosen": usual.CHOSEN, "rejected": usual.REJECTED},
    ExampleKind.LABELLED: {"text": usual.LABELLED_TEXT, "label": usual.ANY_LABEL},
}


class UnknownShape(InputError):
    def __init__(self, source: Source, message: str, guesses: Mapping[str, str] | None = None) -> None:
        super().__init__(f"{_place(source)}: {message}")
        self.guesses = guesses or {}
        """The source's keys that would name its columns, as far as they can be guessed."""


def for_source(
    source: Source, kind: ExampleKind, records: list[Record], single: Layout | None
) -> UnknownShape:
    """`single` is what the rows would be read as under sft."""
    columns = columns_of(records)
    listed = _listed(columns.names)
    if columns.hold_one_message():
        joining = columns.find([*usual.CONVERSATION, "id"]) or "COLUMN"
        message = (
            f"each row is one message, with the columns {listed}.\n"
            f"Name the column that joins them, as conversation: {joining} under the source in a study file, "
            f"or here: {shlex.quote(f'data.conversation={joining}')}"
        )
        return UnknownShape(source, message, {"conversation": joining})
    lacks_pairs = kind == ExampleKind.PREFERENCE and not columns.find([*usual.CHOSEN, *usual.REJECTED])
    if lacks_pairs and single and (single.ratings or single.messages):
        fault = f"dpo needs two answers to each prompt, but {listed} hold one."
        rated = " Those rated as bad are then left out." if single.ratings else ""
        return UnknownShape(source, f"{fault}\nTo train on those, use --task sft.{rated}")
    found = {key: getattr(source, key) or _braced(columns.find(names)) for key, names in _PARTS[kind].items()}
    missing = [key for key, template in found.items() if template is None]
    spare = [
        p for p in _text_paths(records[0]) if not usual.is_bookkeeping(p) and _braced(p) not in found.values()
    ]
    if "label" in missing:  # A text has the most values, and a label the fewest.
        spare.sort(key=lambda path: -len({str(peek(row, path)) for row in records}))
        del spare[len(missing) - 1 : -1]
    guesses = {key: text or f"{{{spare.pop(0) if spare else 'COLUMN'}}}" for key, text in found.items()}
    lines = [f"no {' or '.join(missing or found)} column among {listed}."]
    lines += [
        f"Add the {missing[-1]} to each row."
        if "{COLUMN}" in guesses.values()
        else f"Name them: {as_flags(guesses)}"
    ]
    if kind == ExampleKind.COMPLETION:
        lines += [f"Or train on plain text: {as_flags({'text': guesses['prompt']})}"]
        # Short values in a table's first row look like names, and the flags would then lose that row.
        is_table = re.search(r"\.(csv|tsv|xlsx?)\b", source.path or "", re.IGNORECASE)
        if (
            is_table
            and len(columns.names) == 2
            and "column2" not in columns.names
            and "header" not in source.load
        ):
            lines += [
                'If those are values, and there is no header: --prompt "{column1}" --completion "{column2}"'
            ]
    return UnknownShape(source, "\n".join(lines), guesses)


def for_ranking(source: Source, name: str) -> UnknownShape:
    better = {"completion": f"{{{name}[0]}}"}
    message = (
        f'"{name}" holds lists of two answers, as a ranking does.\n'
        f"To train on the first: {as_flags(better)}\nOn both as a pair: --task dpo\n"
        f"On the list as JSON: {as_flags({'completion': f'{{{name}}}'})}"
    )
    return UnknownShape(source, message, better)


def for_row(row: Record, description: str) -> str:
    filled = [name for name, value in row.items() if value is not None]
    return f"it has only {_listed(filled)}, where other rows have {description}" if filled else "it is empty"


def check_templates(source: Source, records: list[Record]) -> None:
    """A path that no row has is a slip in the template, not a run of bad rows."""
    columns = columns_of(records)
    for key in (*TEMPLATE_KEYS, "group"):
        if (text := getattr(source, key)) is None:
            continue
        for path in Template(text, columns).paths or ([text] if key == "group" else []):
            if all(peek(row, path, default=...) is ... for row in records):
                known = _text_paths(records[0]) if column_of(path, columns) else list(map(str, columns.names))
                raise InputError(
                    f'{_place(source)}: {key} asks for "{{{path}}}", but the columns are '
                    f"{_listed(columns.names)}.\n{suggest(path, known[:_MOST_LISTED])} "
                    "For a brace that is meant as text, write {{ or }}."
                )


def as_flags(templates: Mapping[str, str]) -> str:
    """Quoted for a shell, since the names of columns are the user's text."""
    quoted = {
        k: shlex.quote(text) if set(text) & set('$`"\\!') else f'"{text}"' for k, text in templates.items()
    }
    return " ".join(f"--{key.replace('_', '-')} {text}" for key, text in quoted.items())


def _text_paths(row: Record) -> list[str]:
    """The paths to a row's values, with those that hold words ahead of ids and numbers."""
    leaves = dict(leaf for name, value in row.items() for leaf in leaves_of(str(name), value, depth=3))
    return sorted(leaves, key=lambda path: not (isinstance(leaves[path], str) and " " in leaves[path]))


def _braced(path: str | None) -> str | None:
    return None if path is None else f"{{{path}}}"


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f'"{str(name)[:80]}"' for name in names[:_MOST_LISTED]) + more


def _place(source: Source) -> str:
    return redact(source.path) if source.path else source.name
