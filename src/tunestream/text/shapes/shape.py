"""A source's shape: found from its first rows, and then used to read every row."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.columns import ColumnNames
from tunestream.data.groups import Grouping, group_of
from tunestream.data.rows import Row
from tunestream.text import remarks
from tunestream.text.examples import ExampleKind
from tunestream.text.shapes import advice
from tunestream.text.shapes.cells import as_text, is_blank, opens_objects
from tunestream.text.shapes.choices import Choices
from tunestream.text.shapes.detection import TEMPLATE_KEYS, Detector
from tunestream.text.shapes.evidence import Evidence, evidence_of
from tunestream.text.shapes.fields import Column, Record, Template, column_of
from tunestream.text.shapes.groups import prompt_of, stock_turns
from tunestream.text.shapes.items import Chat, Item, Labelled, NotToLearn, Preference, Turn, Unusable
from tunestream.text.shapes.labelling import Labelling
from tunestream.text.shapes.layout import ChatLayout, LabelLayout, Layout, TextLayout
from tunestream.text.shapes.messages import messages_in
from tunestream.text.shapes.unused import Unused

_SAMPLE_ROWS = 200
_MOST_LAYOUTS = 256


class Shape:
    """Each row is read by its own columns, so a key that appears late, or a file unlike the first, works."""

    def __init__(
        self, source: Source, kind: ExampleKind, sample: Sequence[Row], group_of: Grouping = group_of
    ) -> None:
        records = [row for row in sample if isinstance(row, Mapping)][:_SAMPLE_ROWS]
        self._labelling = Labelling(source, kind, records)
        records = list(self._labelling.sample(records))
        columns = ColumnNames(dict.fromkeys(name for row in records for name in row))
        self._source, self._kind, self._group_of = source, kind, group_of
        self._layout_for = lru_cache(maxsize=_MOST_LAYOUTS)(self._detect)
        self._unused: dict[tuple[int, tuple[str, ...]], tuple[Layout, Unused]] = {}
        try:
            self._evidence = evidence_of(records, columns)
        except (Unusable, RecursionError):  # A bad row among them.
            self._evidence = Evidence()
        self._chat_columns = lru_cache(maxsize=256)(_chat_columns)
        self._guess = _guess(source, kind, records, columns, self._evidence)
        self._group = _group_template(source, columns)
        self._by_answer = source.prompt is not None and not Template(source.prompt, columns).paths
        self._usual_names: frozenset[str] = frozenset()
        self.description = "unknown, for no row could be read"
        if records:
            advice.check_templates(source, records, columns)
            layout = self._commonest_layout(records, columns)
            self.description = str(layout)
            if isinstance(layout, ChatLayout) and not source.completion and columns.find(["instruction"]):
                ranked = _ranked_answers(records, columns)
                if ranked and not any(messages_in(row.get(ranked)) for row in records):
                    raise advice.for_ranking(source, ranked)
            if not isinstance(layout, TextLayout):
                self._usual_names = frozenset(columns.names)
                self._layout_for.cache_clear()
        self._stock = stock_turns(list(self._longer_chats(records)))

    @property
    def identity(self) -> list[Any]:
        """All that decides what a row is read as."""
        keys = (*TEMPLATE_KEYS, "system", "group")
        return [
            self.description,
            sorted(map(str, self._usual_names)),
            sorted(self._stock),
            self._evidence,
            self._labelling.identity,
            *(getattr(self._source, k) for k in keys),
        ]

    def read(self, row: Record, noted: list[str]) -> tuple[Item, int | None]:
        """The row's meaning and its group. Plain text has none, for each of its passages is one."""
        row = self._labelling.flattened(row, noted)
        layout = self._layout_of(row)
        if layout is None:
            raise Unusable(advice.for_row(row, self.description))
        item = layout.read(row, noted)
        if noted and self._source.conversation:
            keys = [self._source.conversation, *(self._group.paths if self._group else ())]
            joining = {usual.plain_name(remarks.UNUSED_FIELD + key) for key in keys}
            noted[:] = [remark for remark in noted if usual.plain_name(remark) not in joining]
        self._unused_by(layout, row, item).note(row, item, noted)
        if self._group is not None:
            return item, self._given_group(self._group, row)
        if isinstance(item, Chat):
            words = item.turns[-1].content if self._by_answer else prompt_of(item.turns, self._stock)
            return item, self._group_of(words)
        if isinstance(item, Preference):
            return item, self._group_of(prompt_of(item.prompt, self._stock))
        if isinstance(item, Labelled):
            return item, self._group_of(f"{item.text}\n\n{item.text_pair}" if item.text_pair else item.text)
        return item, None

    def _unused_by(self, layout: Layout, row: Record, item: Item) -> Unused:
        """The layout is kept with it, so that no other takes its id."""
        found = self._unused.get(key := (id(layout), tuple(row)))
        if found is None:
            if len(self._unused) > _MOST_LAYOUTS:
                self._unused = {}
            keys = [self._source.conversation or "", *(self._group.paths if self._group else ())]
            found = self._unused[key] = layout, Unused(layout, row, item, keys, bool(self._source.prompt))
        return found[1]

    def _longer_chats(self, records: list[Record]) -> Iterator[list[Turn]]:
        """Those in which the user speaks more than once."""
        for row in records:
            with suppress(Unusable, NotToLearn, RecursionError):
                item = layout.read(row, []) if (layout := self._layout_of(row)) else None
                if isinstance(item, Chat | Preference):
                    turns = item.turns if isinstance(item, Chat) else item.prompt
                    if sum(turn.role == "user" for turn in turns) > 1:
                        yield turns

    def _layout_of(self, row: Record) -> Layout | None:
        names = tuple(row)
        # "conversation" may as well be an id, and "dialogue" plain text.
        others = [name for name in self._chat_columns(names) if not _holds_chat(row[name])]
        return self._layout_for(names, *others)

    def _detect(self, names: tuple[str, ...], *not_chats: str) -> Layout | None:
        if self._guess is not None:
            return self._guess
        if not_chats and self._source.prompt is None:
            names = tuple(name for name in names if name not in not_chats or _is_summarised(name, names))
            if dialogue := next((name for name in not_chats if name in names), None):
                source = self._source.model_copy(update={"prompt": dialogue})
                return Detector(source, names, self._evidence).layout(self._kind)
        layout = Detector(self._source, names, self._evidence).layout(self._kind)
        # A labelled row that lost its label is a bad row, not plain text.
        is_remnant = isinstance(layout, TextLayout) and not self._usual_names.isdisjoint(names)
        return None if is_remnant else layout

    def _commonest_layout(self, records: list[Record], columns: ColumnNames) -> Layout:
        layouts = [layout for row in records if (layout := self._layout_of(row)) is not None]
        if not layouts or advice.names_no_chat(layouts[0], self._source, records):
            raise advice.for_source(self._source, self._kind, records, columns)
        return Counter(layouts).most_common(1)[0][0]

    def _given_group(self, template: Template, row: Record) -> int:
        if self._source.conversation and (messages := row.get("messages")):
            row = {**messages[0], **row}
        if is_blank(text := as_text(template(row))):
            raise Unusable(f"the group {template} is empty")
        return self._group_of(text)


def _chat_columns(names: tuple[str, ...]) -> list[str]:
    return ColumnNames(names).each(usual.MESSAGES)


def _holds_chat(cell: Any) -> bool:
    if isinstance(cell, str):
        return opens_objects(cell) or cell.lstrip().startswith("[[")
    return isinstance(cell, Mapping) or (hasattr(cell, "__len__") and not isinstance(cell, bytes))


def _is_summarised(name: str, names: tuple[str, ...]) -> bool:
    return usual.plain_name(name) == "dialogue" and ColumnNames(names).find(["summary"]) is not None


def _group_template(source: Source, columns: ColumnNames) -> Template | None:
    if source.group is None:
        return None
    is_template = "{" in source.group and column_of(source.group, columns) is None
    return Template(source.group if is_template else f"{{{source.group}}}", columns)


def _guess(
    source: Source, kind: ExampleKind, records: list[Record], columns: ColumnNames, evidence: Evidence
) -> Layout | None:
    """Where names say nothing, the values may."""
    if any(getattr(source, key) is not None for key in TEMPLATE_KEYS):
        return None
    pair = _nameless_pair(records, columns)
    if kind == ExampleKind.LABELLED and pair:
        text, label = sorted(pair, key=lambda name: -len({str(row.get(name)) for row in records}))
        return LabelLayout(Column(text), Column(label))
    if kind == ExampleKind.COMPLETION and "column3" in pair:
        named = source.model_copy(update={"prompt": pair[0], "completion": pair[1]})
        return Detector(named, columns.names).layout(kind)
    if kind == ExampleKind.PREFERENCE and (ranked := _ranked_answers(records, columns)):
        sides = {"chosen": f"{{{ranked}[0]}}", "rejected": f"{{{ranked}[1]}}"}
        return Detector(source.model_copy(update=sides), columns.names).layout(kind)
    if kind != ExampleKind.COMPLETION or Detector(source, columns.names).layout(kind) is not None:
        return None
    systems = columns.each(usual.SYSTEM)  # Gemini's has a role, as a message does.
    chats = [
        n for n in columns.names if n not in systems and any(messages_in(r.get(n)) for r in records[:10])
    ]
    if len(chats) == 1:
        named = source.model_copy(update={"prompt": chats[0]})
        layout = Detector(named, columns.names, evidence).layout(kind)
        return layout if isinstance(layout, ChatLayout) else None
    # A lone "prompt" column has lost its answers; a lone column of any other name is text.
    if len(columns.names) == 1 and not columns.find([*usual.PROMPT, *usual.MESSAGES]):
        name = columns.names[0]
        return (
            TextLayout(Column(name)) if all(isinstance(row.get(name, ""), str) for row in records) else None
        )
    return None


def _ranked_answers(records: list[Record], columns: ColumnNames) -> str | None:
    """LLaMA-Factory's older pairs: the output is a list of the better answer and the worse."""
    name = None if columns.find(usual.REJECTED) else columns.find(usual.COMPLETION)
    cells = [row.get(name) for row in records if name]
    return name if 2 * sum(isinstance(cell, list) and len(cell) == 2 for cell in cells) > len(cells) else None


def _nameless_pair(records: list[Record], columns: ColumnNames) -> list[str]:
    """The two columns of a table with no header, after its row numbers if it has them."""
    if columns.names == ["column1", "column2", "column3"]:
        numbers = [str(row.get("column1")) for row in records]
        return (
            columns.names[1:] if all(map(str.isdigit, numbers)) and len(set(numbers)) == len(numbers) else []
        )
    return columns.names if tuple(columns.names) == usual.NAMELESS else []


def likely_kind(source: Source, sample: Sequence[Row]) -> ExampleKind:
    """What the rows were most likely collected as."""
    records = [row for row in sample if isinstance(row, Mapping)]
    rows = Labelling(source, ExampleKind.LABELLED, records).sample(records)
    columns = ColumnNames(dict.fromkeys(name for row in rows for name in row))
    if Detector(source, columns.names).layout(ExampleKind.PREFERENCE) is not None:
        return ExampleKind.PREFERENCE
    texts = [*usual.LABELLED_TEXT, *(first for first, _ in usual.TEXT_PAIRS)]
    has_text = columns.find(texts) and not Choices.among(columns)
    labelled = source.label is not None or (columns.find(usual.LABEL) and has_text)
    return (
        ExampleKind.LABELLED
        if labelled and not columns.find([*usual.COMPLETION, *usual.MESSAGES])
        else ExampleKind.COMPLETION
    )
