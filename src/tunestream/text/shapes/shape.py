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
from tunestream.text.examples import ExampleKind
from tunestream.text.shapes import advice
from tunestream.text.shapes.cells import as_text, is_blank, opens_objects
from tunestream.text.shapes.choices import Choices
from tunestream.text.shapes.detection import TEMPLATE_KEYS, Detector
from tunestream.text.shapes.evidence import Evidence, evidence_of
from tunestream.text.shapes.fields import Column, Field, Record, Template, column_of, columns_of, peek
from tunestream.text.shapes.groups import prompt_of, stock_turns
from tunestream.text.shapes.items import Chat, Item, Labelled, NotToLearn, Preference, Turn, Unusable
from tunestream.text.shapes.labelling import Labelling
from tunestream.text.shapes.layout import Layout
from tunestream.text.shapes.messages import messages_in
from tunestream.text.shapes.unused import Unused

_SAMPLE_ROWS = 200


class Shape:
    """Each row is read by its own columns, so a key that appears late, or a file unlike the first, works."""

    def __init__(
        self, source: Source, kind: ExampleKind, sample: Sequence[Row], group_of: Grouping = group_of
    ) -> None:
        self._source, self._kind, self._group_of = source, kind, group_of
        records = [row for row in sample if isinstance(row, Mapping)][:_SAMPLE_ROWS]
        self._labelling = Labelling(source, records)
        records = list(self._labelling.sample(records))
        columns = columns_of(records)
        try:
            self._evidence = evidence_of(records, columns, kind == ExampleKind.LABELLED)
        except (Unusable, RecursionError):  # A bad row among them.
            self._evidence = Evidence()
        self._given = _templates(source, columns) or self._implied(records, columns)
        self._group = _group_template(source.group, columns)
        self._chat_columns = lru_cache(maxsize=256)(lambda names: ColumnNames(names).each(usual.MESSAGES))
        self._layout_for = lru_cache(maxsize=256)(self._detect)
        self._usual_names: frozenset[str] = frozenset()
        self.description = "unknown, for no row could be read"
        if records:
            layout = self._checked_layout(records, columns)
            self.description = str(layout)
            if layout.label or not layout.text:
                self._usual_names = frozenset(columns.names)
                self._layout_for.cache_clear()
        self._stock = stock_turns(list(self._longer_chats(records)))

    @property
    def identity(self) -> list[Any]:
        """All that decides what a row is read as."""
        settings = [getattr(self._source, key) for key in (*TEMPLATE_KEYS, "system", "group")]
        found = [sorted(map(str, self._usual_names)), sorted(self._stock), self._evidence]
        return [self.description, *found, self._labelling.identity, *settings]

    def read(self, row: Record, noted: list[str]) -> tuple[Item, int | None]:
        """The row's meaning and its group. Plain text has none, for each of its passages is one."""
        row = self._labelling.flattened(row)
        if not (found := self._layout_of(row)):
            raise Unusable(advice.for_row(row, self.description))
        layout, unused = found
        item = layout.read(row, noted)
        unused.note(row, item, noted)
        return item, None if (words := self._group_words(row, item)) is None else self._group_of(words)

    def _group_words(self, row: Record, item: Item) -> str | None:
        if self._group:
            if is_blank(text := as_text(self._group(_with_first_message(row, self._source)))):
                raise Unusable(f"the group {self._group} is empty")
            return text
        if isinstance(item, Chat):
            is_fixed = "prompt" in self._given and not self._given["prompt"].paths
            return item.turns[-1].content if is_fixed else prompt_of(item.turns, self._stock)
        if isinstance(item, Labelled):
            return f"{item.text}\n\n{item.text_pair}" if item.text_pair else item.text
        return prompt_of(item.prompt, self._stock) if isinstance(item, Preference) else None

    def _layout_of(self, row: Record) -> tuple[Layout, Unused] | None:
        names = tuple(row)
        # "conversation" may as well be an id, and "dialogue" plain text.
        not_chats = [name for name in self._chat_columns(names) if not _may_be_chat(row[name])]
        return self._layout_for(names, *not_chats)

    def _detect(self, names: tuple[str, ...], *not_chats: str) -> tuple[Layout, Unused] | None:
        given, columns = dict(self._given), ColumnNames(names)
        if self._source.system:
            given["system"] = Template(self._source.system, columns, lenient=True)
        dialogue = ColumnNames(not_chats).find(["dialogue"])
        if dialogue and columns.find(["summary"]) and "text" not in given:
            given.setdefault("prompt", Column(dialogue))
        layout = Detector(given, names, self._evidence, not_chats).layout(self._kind)
        # A labelled row that lost its label is a bad row, not plain text.
        if layout is None or (layout.text and not layout.label and not self._usual_names.isdisjoint(names)):
            return None
        return layout, Unused(layout, columns, self._source, self._group)

    def _implied(self, records: list[Record], columns: ColumnNames) -> dict[str, Field]:
        """The templates that the values call for, where the names say nothing."""
        if self._kind == ExampleKind.PREFERENCE and (ranked := _ranking(records, columns)):
            return {
                key: Template(f"{{{ranked}[{at}]}}", columns) for at, key in enumerate(("chosen", "rejected"))
            }
        detector = Detector({}, columns.names, self._evidence)
        if self._kind != ExampleKind.COMPLETION or detector.layout(self._kind):
            return {}
        systems = columns.each(usual.SYSTEM)  # Gemini's has a role, as a message does.
        chats = [name for name in columns.names if name not in systems and _has_chats(name, records[:10])]
        if len(chats) == 1:
            return {"prompt": Column(chats[0])}
        # A lone "prompt" column has lost its answers; a lone column of any other name is text.
        is_lone = len(columns.names) == 1 and not columns.find([*usual.PROMPT, *usual.MESSAGES])
        is_text = is_lone and all(isinstance(cell, str) for row in records for cell in row.values())
        return {"text": Column(columns.names[0])} if is_text else {}

    def _checked_layout(self, records: list[Record], columns: ColumnNames) -> Layout:
        """The commonest among these rows. Raises InputError where they have none, or one that is in doubt."""
        source = self._source
        advice.check_templates(source, [_with_first_message(row, source) for row in records])
        layouts = Counter(found[0] for row in records if (found := self._layout_of(row)))
        layout = max(layouts, key=layouts.__getitem__, default=None)
        chats = layout and layout.messages
        if not layout or (isinstance(chats, Template) and not _has_chats(chats.paths[0], records)):
            single = Detector(self._given, columns.names, self._evidence).layout(ExampleKind.COMPLETION)
            raise advice.for_source(source, self._kind, records, single)
        may_rank = layout.completion and not source.completion and columns.find(["instruction"])
        if may_rank and (ranked := _ranking(records, columns)) and not _has_chats(ranked, records):
            raise advice.for_ranking(source, ranked)
        return layout

    def _longer_chats(self, records: list[Record]) -> Iterator[list[Turn]]:
        """Those in which the user speaks more than once."""
        for row in records:
            with suppress(Unusable, NotToLearn, RecursionError):
                item = found[0].read(row, []) if (found := self._layout_of(row)) else None
                if isinstance(item, Chat | Preference):
                    turns = item.turns if isinstance(item, Chat) else item.prompt
                    if sum(turn.role == "user" for turn in turns) > 1:
                        yield turns


def _templates(source: Source, columns: ColumnNames) -> dict[str, Field]:
    return {
        key: Template(text, columns) for key in TEMPLATE_KEYS if (text := getattr(source, key)) is not None
    }


def _group_template(group: str | None, columns: ColumnNames) -> Template | None:
    if group is None:
        return None
    return Template(group if "{" in group and column_of(group, columns) is None else f"{{{group}}}", columns)


def _with_first_message(row: Record, source: Source) -> Record:
    """Where rows were joined into a conversation, their other columns went into its messages."""
    return {**row["messages"][0], **row} if source.conversation and row.get("messages") else row


def _may_be_chat(cell: Any) -> bool:
    if isinstance(cell, str):
        return opens_objects(cell) or cell.lstrip().startswith("[[")
    return hasattr(cell, "__len__") and not isinstance(cell, bytes)


def _has_chats(path: str, records: list[Record]) -> bool:
    return any(messages_in(peek(row, path)) for row in records)


def _ranking(records: list[Record], columns: ColumnNames) -> str | None:
    """LLaMA-Factory's older pairs: the output is a list of the better answer and the worse."""
    name = None if columns.find(usual.REJECTED) else columns.find(usual.COMPLETION)
    cells = [row.get(name) for row in records if name]
    return name if 2 * sum(isinstance(cell, list) and len(cell) == 2 for cell in cells) > len(cells) else None


def likely_kind(source: Source, sample: Sequence[Row]) -> ExampleKind:
    """What the rows were most likely collected as."""
    records = [row for row in sample if isinstance(row, Mapping)]
    columns = columns_of(Labelling(source, records).sample(records))
    if Detector(_templates(source, columns), columns.names, Evidence()).layout(ExampleKind.PREFERENCE):
        return ExampleKind.PREFERENCE
    has_text = columns.find([*usual.LABELLED_TEXT, *(first for first, _ in usual.TEXT_PAIRS)])
    labelled = source.label is not None or (
        columns.find(usual.LABEL) and has_text and not Choices.among(columns)
    )
    has_answers = columns.find([*usual.COMPLETION, *usual.MESSAGES])
    return ExampleKind.LABELLED if labelled and not has_answers else ExampleKind.COMPLETION
