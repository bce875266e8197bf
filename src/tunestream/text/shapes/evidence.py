"""What a source's first rows show about its columns, where a name alone leaves the role open."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames
from tunestream.text.shapes.cells import as_text, is_empty
from tunestream.text.shapes.choices import Choices
from tunestream.text.shapes.fields import Record
from tunestream.text.shapes.ratings import kinds_of_values


class Evidence(NamedTuple):
    ruled_out: tuple[str, ...] = ()
    """Columns that are named as material or choices, but hold something else."""
    first_index: int | None = None
    """Where the right choice is given by its number, that of the first."""
    ratings: Mapping[str, list[str]] = {}
    nameless: tuple[str, ...] = usual.NAMELESS
    """In a table with no header, the text and its answer or label."""


def evidence_of(records: Sequence[Record], columns: ColumnNames, has_labels: bool) -> Evidence:
    ruled_out = []
    prompt, answer = columns.find(usual.PROMPT), columns.find(usual.COMPLETION)
    for name in columns.each(usual.MATERIAL) if prompt and answer else ():
        filled = (row for row in records if not is_empty(row.get(name)))
        copies = [is_copy(*(as_text(row.get(key or "")) for key in (name, prompt, answer))) for row in filled]
        if 2 * sum(copies) > len(copies):
            ruled_out.append(name)
    choices, right = Choices.among(columns), answer or columns.find(usual.RIGHT_CHOICE)
    if choices and not any(choices.options(r) or isinstance(r.get(choices.paths[0]), str) for r in records):
        ruled_out += choices.paths
    first_index = choices.first_index(right, records) if choices and right else None
    nameless = _nameless(records, columns.names, has_labels)
    return Evidence(tuple(ruled_out), first_index, kinds_of_values(records, columns), nameless)


def _nameless(records: Sequence[Record], names: list[str], has_labels: bool) -> tuple[str, ...]:
    """A first of three columns may number the rows. A label has fewer values than its text."""
    values = {name: {str(row.get(name)) for row in records} for name in (*usual.NAMELESS, "column3")}
    is_numbered = len(values["column1"]) == len(records) and all(map(str.isdigit, values["column1"]))
    pair = names[1:] if is_numbered and names == list(values) else usual.NAMELESS
    return tuple(sorted(pair, key=lambda name: -len(values[name])) if has_labels else pair)


def is_copy(cell: str, prompt: str, answer: str) -> bool:
    """Whether it is the prompt or the answer once more, or both in some format, as Alpaca's "text" is."""
    prompt, answer = prompt.strip(), answer.strip()
    return cell.strip() in (prompt, answer) or (prompt.partition("\n")[0] in cell and answer[:80] in cell)
