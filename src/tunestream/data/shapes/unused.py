"""The columns that a layout leaves out, and the templates that would use them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from tunestream.data import remarks
from tunestream.data.shapes import columns as usual
from tunestream.data.shapes.cells import is_empty
from tunestream.data.shapes.columns import ColumnNames
from tunestream.data.shapes.evidence import is_copy
from tunestream.data.shapes.fields import Field, Record, column_of, leaves_of, reach
from tunestream.data.shapes.items import Chat, Item, Preference, Unusable
from tunestream.data.shapes.layout import (
    ChatLayout,
    ChosenLayout,
    LabelLayout,
    Layout,
    PreferenceLayout,
    TextLayout,
)
from tunestream.data.shapes.messages import messages_in


class Unused:
    def __init__(self, layout: Layout, example: Record, also_used: Sequence[str]) -> None:
        """`example` is a row with the columns that the layout was found from."""
        columns = ColumnNames(example)
        paths = [*also_used, *(path for field in _fields(layout) for path in field.paths)]
        used = {column_of(path, columns) for path in paths}
        if isinstance(layout, PreferenceLayout | ChosenLayout):
            used.update(columns.each(usual.MESSAGES))  # A copy of the chosen side.
        if isinstance(layout, LabelLayout):
            used.update(columns.each(("label", "labels")))  # The number of the label's name.
        # A template that reaches into an object leaves the rest of that object out.
        entered = used - {columns.find([path]) for path in paths} - set(columns.each(usual.MESSAGES))
        inner = [
            leaf
            for name in columns.names
            if name in entered
            for leaf, _ in leaves_of(str(name), example[name], depth=3)
            if not leaf.startswith(tuple(paths)) and "[" not in leaf
        ]
        templates, key = _templates(layout, example)
        self._remarks = {
            path: _remark(str(path), key, templates)
            for path in [*(name for name in columns.names if name not in used), *inner]
            if ColumnNames([path]).find(usual.MEDIA) or not usual.is_bookkeeping(path)
        }

    def note(self, row: Record, item: Item, noted: list[str]) -> None:
        for path, remark in self._remarks.items():
            try:
                cell = reach(row, path)
                if not is_empty(cell) and not (isinstance(cell, str) and _repeats(cell, item)):
                    noted.append(remark)
            except Unusable:
                continue


def _fields(part: Any) -> Iterator[Field]:
    if dataclasses.is_dataclass(part):
        part = tuple(vars(part).values())
    if isinstance(part, tuple):
        for each in part:
            yield from _fields(each)
    elif hasattr(part, "paths"):
        yield part


def _remark(path: str, key: str, templates: dict[str, str]) -> str:
    name = ColumnNames([path])
    if name.find(usual.MEDIA):
        return remarks.MEDIA
    if name.find(usual.REJECTED) and key != "text":
        return remarks.HALF_A_PAIR
    is_working = "completion" in templates and name.find(usual.WORKING)
    return remarks.unused_column(path, "completion" if is_working else key, templates)


def _templates(layout: Layout, example: Record) -> tuple[dict[str, str], str]:
    """The templates that read rows as the layout does, and the key of the one that takes more input."""
    if isinstance(layout, TextLayout):
        return {"text": layout.text.template}, "text"
    if isinstance(layout, LabelLayout):
        fields = {"text": layout.text, "text_pair": layout.text_pair, "label": layout.label}
        return {key: field.template for key, field in fields.items() if field}, "text"
    opening = layout.pairs.opening if isinstance(layout, ChosenLayout) else layout.opening
    if opening.prompt is None or messages_in(opening.prompt(example)):
        return {}, "system"
    templates = {
        "prompt": " ".join(f.template for f in (opening.prompt, *opening.contexts, *opening.material))
    }
    if isinstance(layout, ChatLayout) and layout.completion:
        templates["completion"] = layout.completion.template
    return templates, "prompt"


def _repeats(cell: str, item: Item) -> bool:
    if not isinstance(item, Chat | Preference):
        return cell.strip() == item.text.strip()
    turns = item.turns if isinstance(item, Chat) else item.prompt + item.chosen
    return is_copy(cell, next((turn.content for turn in turns if turn.role == "user"), ""), turns[-1].content)
