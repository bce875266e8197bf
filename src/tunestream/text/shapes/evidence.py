"""What a source's first rows show about its columns, where a name alone leaves the role open."""

from collections.abc import Sequence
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
    ratings: dict[str, list[str]] | None = None


def evidence_of(records: Sequence[Record], columns: ColumnNames) -> Evidence:
    def filled(name: str) -> list[Record]:
        return [row for row in records if not is_empty(row.get(name))]

    ruled_out = []
    prompt, answer = columns.find(usual.PROMPT), columns.find(usual.COMPLETION)
    for name in columns.each(usual.MATERIAL) if prompt and answer else ():
        texts = [[as_text(row.get(key or "")) for key in (name, prompt, answer)] for row in filled(name)]
        if 2 * sum(is_copy(*each) for each in texts) > len(texts):
            ruled_out.append(name)
    choices, right = Choices.among(columns), answer or columns.find(usual.RIGHT_CHOICE)
    if choices and not any(
        choices.options(row) or isinstance(row.get(choices.paths[0]), str) for row in records
    ):
        ruled_out += choices.paths
    first_index = choices.first_index(right, records) if choices and right else None
    return Evidence(tuple(ruled_out), first_index, kinds_of_values(records, columns))


def is_copy(cell: str, prompt: str, answer: str) -> bool:
    """Whether it is the prompt or the answer once more, or both in some format, as Alpaca's "text" is."""
    prompt, answer = prompt.strip(), answer.strip()
    return cell.strip() in (prompt, answer) or (prompt.partition("\n")[0] in cell and answer[:80] in cell)
