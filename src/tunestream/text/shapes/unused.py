"""The columns that a layout leaves out, and the warnings that say how to use them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames, plain_name
from tunestream.text import remarks
from tunestream.text.shapes.advice import as_flags
from tunestream.text.shapes.cells import as_mark, is_empty
from tunestream.text.shapes.choices import Choices
from tunestream.text.shapes.evidence import is_copy
from tunestream.text.shapes.fields import Column, Field, Record, column_of, leaves_of, peek
from tunestream.text.shapes.items import Chat, Item, NotToLearn, Preference, Turn
from tunestream.text.shapes.layout import Layout
from tunestream.text.shapes.messages import messages_in

_MOST_NAMED = 40


class Unused:
    def __init__(self, layout: Layout, columns: ColumnNames, source: Source, group: Field | None) -> None:
        joining = [*filter(None, [source.conversation]), *(group.paths if group else ())]
        self._joining = {plain_name(remarks.UNUSED_FIELD + key) for key in joining if source.conversation}
        # The source's own system prompt counts only in rows that have none, so each row must show it.
        systems = [field for field in layout.systems if isinstance(field, Column)]
        fields = [*vars(layout).values(), *layout.contexts, *layout.material, *systems]
        self._paths = (*joining, *(path for field in fields for path in getattr(field, "paths", ())))
        used = {column_of(path, columns) for path in self._paths}
        used.update(columns.each(("label", "labels")) if layout.label else ())  # The number of its name.
        self._left = [name for name in columns.names if name not in used and not usual.is_bookkeeping(name)]
        # A template that reaches into an object leaves the rest of that object out.
        whole = {columns.find([path]) for path in self._paths}
        self._entered = [name for name in columns.names if name in used and name not in whole]
        # A prompt's template names all that the answers rest on.
        self._media = (
            [] if layout.text or source.prompt else [n for n in columns.each(usual.MEDIA) if n not in used]
        )
        self._prompt, self._templates = layout.prompt, json.dumps(_templates(layout))

    def note(self, row: Record, item: Item, noted: list[str]) -> None:
        if self._joining:
            noted[:] = [remark for remark in noted if plain_name(remark) not in self._joining]
        if self._media and any(
            not is_empty(row[name]) and as_mark(row[name]) is None for name in self._media
        ):
            raise NotToLearn(remarks.MEDIA)
        if not (self._left or self._entered):
            return
        inner = (path for name in self._entered for path, _ in leaves_of(str(name), row[name], depth=3))
        inner = (p for p in inner if not (p.startswith(self._paths) or "[" in p or usual.is_bookkeeping(p)))
        turns, templates = _turns(item), self._templates
        if templates == "{}" or (self._prompt and messages_in(self._prompt(row))):
            templates = "{}" if turns[0].role == "system" else '{"system": ""}'
        for path in (*self._left, *inner):
            if not is_empty(cell := peek(row, path)) and not _repeats(path, cell, turns):
                noted.append(f"{remarks.UNUSED_COLUMN}{templates}\n{path}")


def _templates(layout: Layout) -> dict[str, str]:
    """Those that read rows as the layout does. The first can take more input."""
    if layout.text:
        fields = {"text": layout.text, "text_pair": layout.text_pair, "label": layout.label}
        return {key: field.template for key, field in fields.items() if field}
    if not layout.prompt or layout.history or any(isinstance(field, Choices) for field in layout.material):
        return {}
    prompt = " ".join(field.template for field in (layout.prompt, *layout.contexts, *layout.material))
    return {"prompt": prompt} | ({"completion": layout.completion.template} if layout.completion else {})


def _turns(item: Item) -> list[Turn]:
    if isinstance(item, Preference):
        return item.prompt + item.chosen
    return item.turns if isinstance(item, Chat) else [Turn("user", item.text)]


def _repeats(path: str, cell: Any, turns: list[Turn]) -> bool:
    if not isinstance(cell, str):  # Beside a pair, "messages" is as a rule a copy of the chosen side.
        return isinstance(cell, list) and len(cell) <= len(turns) and path in usual.MESSAGES
    if len(turns) == 1 or (turns[0].role == "system" and cell.strip() in turns[0].content):
        return len(turns) > 1 or cell.strip() == turns[0].content.strip()
    return is_copy(cell, next((turn.content for turn in turns if turn.role == "user"), ""), turns[-1].content)


def describe_unused(places: Mapping[str, int], locate: Callable[[int], str]) -> Iterator[str]:
    """Warnings for the remarks that name something unused, given where each was first made."""
    columns: dict[str, tuple[list[str], dict[str, str], int]] = {}
    for remark in [remark for remark in places if remark.startswith("unused")][:_MOST_NAMED]:
        kind, _, detail = remark.partition(":")
        if f"{kind}:" == remarks.UNUSED_FIELD:
            yield (
                f'Messages have the field "{detail}", which is unused (first at {locate(places[remark])}). '
                "To train on it, join it to their content with `transform`."
            )
            continue
        stored, _, path = detail.partition("\n")
        way = _way_to_use(path, templates := json.loads(stored))
        paths, wider, _ = columns.setdefault(
            stored if way in templates else way, ([], templates, places[remark])
        )
        paths.append(f'"{path}"')
        if way in templates:
            wider[way] = (
                f"{{{path}}} {wider[way]}" if way == "completion" else f"{wider[way]} {{{path}}}"
            ).strip()
    for way, (paths, wider, place) in columns.items():
        named = f"column {paths[0]} is" if len(paths) == 1 else f"columns {', '.join(paths)} are"
        fix = f"To use that, add: {as_flags(wider)}" if way.startswith("{") else way
        yield f"The {named} unused (first at {locate(place)}). {fix}"


def _way_to_use(path: str, templates: dict[str, str]) -> str:
    """The key of the template in which the column belongs, or else advice in words."""
    name, key = ColumnNames([path]), next(iter(templates), None)
    if name.find(usual.MEDIA):
        return "It is not read, since only text is trained."
    if key != "text":
        if name.find([*usual.CHOSEN, *usual.REJECTED]):
            return "To train on pairs, add --task dpo."
        if name.find(usual.RATING) or re.search("score|rating|reward", path, re.IGNORECASE):
            return "If that rates the answers, leave the bad ones out with `filter`."
        if name.find(usual.MESSAGES) and "completion" not in templates:
            return f"To use that, add: {as_flags({'prompt': f'{{{path}}}'})}"
        if name.find(usual.WORKING):
            key = "completion" if "completion" in templates else None
    return key or "To use that, join it to the prompt or the answer with `transform`."
