"""The columns that a layout leaves out, and the templates that would use them."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames
from tunestream.text import remarks
from tunestream.text.shapes.cells import as_mark, is_empty
from tunestream.text.shapes.choices import Choices
from tunestream.text.shapes.evidence import is_copy
from tunestream.text.shapes.fields import Column, Field, Record, column_of, leaves_of, reach
from tunestream.text.shapes.items import Chat, Item, Preference, Turn, Unusable
from tunestream.text.shapes.layout import (
    ChatLayout,
    LabelLayout,
    Layout,
    Opening,
    TextLayout,
)
from tunestream.text.shapes.messages import leave_out_media, messages_in


class Unused:
    def __init__(
        self, layout: Layout, example: Record, item: Item, also_used: Sequence[str], has_prompt: bool
    ) -> None:
        """`example` is a row with the columns that the layout was found from, and `item` is what it means.

        Where the source `has_prompt` as a template, that is all that the answers rest on.
        """
        columns = ColumnNames(example)
        opening = getattr(getattr(layout, "pairs", layout), "opening", Opening())
        # The source's own system prompt counts only in rows that have none, so each row must show it.
        fields = (f for f in _fields(layout) if f not in opening.systems or isinstance(f, Column))
        paths = [*filter(None, also_used), *(path for field in fields for path in field.paths)]
        used = {column_of(path, columns) for path in paths}
        if isinstance(layout, LabelLayout):
            used.update(columns.each(("label", "labels")))  # The number of the label's name.
        # A template that reaches into an object leaves the rest of that object out.
        entered = used - {columns.find([path]) for path in paths}
        inner = [
            leaf
            for name in columns.names
            if name in entered
            for leaf, _ in leaves_of(str(name), example[name], depth=3)
            if not leaf.startswith(tuple(paths)) and "[" not in leaf
        ]
        templates, key = _templates(layout, opening, example)
        if key == "system" and _turns(item)[0].role == "system":
            key = ""
        left = [*(name for name in columns.names if name not in used), *inner]
        is_chat = isinstance(item, Chat | Preference)
        self._media = ColumnNames(left).each(usual.MEDIA) if is_chat and not has_prompt else []
        self._remarks = {
            path: _remark(str(path), key, templates) for path in left if not usual.is_bookkeeping(path)
        }

    def note(self, row: Record, item: Item, noted: list[str]) -> None:
        if self._media and any(
            not is_empty(row[name]) and as_mark(row[name]) is None for name in self._media
        ):
            leave_out_media(noted)
        for path, remark in self._remarks.items():
            try:
                cell = reach(row, path)
                if not is_empty(cell) and not _repeats(path, cell, item):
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
        return remarks.UNUSED_MEDIA + path
    if key != "text":
        if name.find([*usual.CHOSEN, *usual.REJECTED]):
            return remarks.HALF_A_PAIR
        if name.find(usual.RATING) or re.search("score|rating|reward", path, re.IGNORECASE):
            return remarks.UNUSED_RATING + path
        if name.find(usual.MESSAGES) and "completion" not in templates:
            return remarks.unused_column(path, "prompt", {})
        if name.find(usual.WORKING):
            key = "completion" if "completion" in templates else ""
    return remarks.unused_column(path, key, templates) if key else remarks.NO_FLAG + path


def _templates(layout: Layout, opening: Opening, example: Record) -> tuple[dict[str, str], str]:
    """The templates that read rows as the layout does, and the key of the one that takes more input."""
    if isinstance(layout, TextLayout):
        return {"text": layout.text.template}, "text"
    if isinstance(layout, LabelLayout):
        fields = {"text": layout.text, "text_pair": layout.text_pair, "label": layout.label}
        return {key: field.template for key, field in fields.items() if field}, "text"
    # A prompt's template would take the place of these.
    has_more = opening.history or any(isinstance(field, Choices) for field in opening.material)
    if has_more or opening.prompt is None or messages_in(opening.prompt(example)):
        return {}, "system"
    templates = {
        "prompt": " ".join(f.template for f in (opening.prompt, *opening.contexts, *opening.material))
    }
    if isinstance(layout, ChatLayout) and layout.completion:
        templates["completion"] = layout.completion.template
    return templates, "prompt"


def _turns(item: Item) -> list[Turn]:
    if isinstance(item, Preference):
        return item.prompt + item.chosen
    return item.turns if isinstance(item, Chat) else [Turn("user", item.text)]


def _repeats(path: str, cell: Any, item: Item) -> bool:
    turns = _turns(item)
    if not isinstance(cell, str):  # Beside a pair, "messages" is as a rule a copy of the chosen side.
        return isinstance(cell, list) and len(cell) <= len(turns) and path in usual.MESSAGES
    if len(turns) == 1 or (turns[0].role == "system" and cell.strip() in turns[0].content):
        return len(turns) > 1 or cell.strip() == turns[0].content.strip()
    return is_copy(cell, next((turn.content for turn in turns if turn.role == "user"), ""), turns[-1].content)
