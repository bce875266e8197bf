"""A source's shape: found from its first rows, and then used to read every row."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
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
from tunestream.text.shapes.cells import as_mark, as_text, is_blank, is_copy, is_empty, opens_objects
from tunestream.text.shapes.choices import Choices
from tunestream.text.shapes.detection import TEMPLATE_KEYS, Detector, Evidence, evidence_of
from tunestream.text.shapes.fields import Column, Field, Record, Template, column_of, columns_of, peek
from tunestream.text.shapes.groups import prompt_of, stock_turns
from tunestream.text.shapes.items import Chat, Item, Labelled, NotToLearn, Preference, Turn, Unusable
from tunestream.text.shapes.labelling import Labelling
from tunestream.text.shapes.layout import Layout
from tunestream.text.shapes.messages import messages_in

_SAMPLE_ROWS = 200
_MEDIA = ColumnNames(usual.MEDIA)


class Shape:
    """Each row is read by its own columns, so a key that appears late, or a file unlike the first, works."""

    def __init__(
        self,
        source: Source,
        kind: ExampleKind,
        sample: Sequence[Row],
        group_of: Grouping = group_of,
        *,
        rates: bool = True,
    ) -> None:
        """With `rates`, a column may say that a row's answer is not to be learned."""
        self._source, self._kind, self._group_of, self._rates = source, kind, group_of, rates
        records = [row for row in sample if isinstance(row, Mapping)][:_SAMPLE_ROWS]
        self._labelling = Labelling(source, records)
        columns = columns_of(records := list(self._labelling.sample(records)))
        self._evidence = Evidence()
        with suppress(Unusable, RecursionError):  # A bad row among them.
            self._evidence = evidence_of(records, columns, kind == ExampleKind.LABELLED)
        self._given = _templates(source, columns) or self._implied(records, columns)
        self._group = None if source.group is None else _group_template(source.group, columns)
        self._chat_columns = lru_cache(maxsize=256)(lambda names: ColumnNames(names).each(usual.MESSAGES))
        self._layout_for = lru_cache(maxsize=256)(self._detect)
        layout = self._checked_layout(records, columns) if records else None
        self.description = str(layout or "unknown, for no row could be read")
        self._answered = frozenset(columns.names if layout and not layout.is_plain_text else ())
        """A row that has one of these columns and no answer or label is a bad row, not plain text."""
        self._stock = stock_turns(list(self._chats(records)))
        settings = [getattr(source, key) for key in (*TEMPLATE_KEYS, "system", "group")]
        found = [sorted(map(str, self._answered)), sorted(self._stock), self._evidence]
        self.identity = [self.description, *found, self._labelling.identity, *settings]
        """All that decides what a row is read as."""

    def read(self, row: Record, noted: list[str]) -> tuple[Item, int | None]:
        """The row's meaning and its group. Plain text has none, for each of its passages is one."""
        layout, unused = self._layout_of(row := self._labelling.flattened(row))
        if not layout or (layout.is_plain_text and not self._answered.isdisjoint(row)):
            filled = advice.listed([name for name, value in row.items() if value is not None])
            reason = f"it has only {filled}, where other rows have {self.description}"
            raise Unusable(reason if filled else "it is empty")
        item = layout.read(row, noted)
        if self._source.conversation:  # What joins or groups the messages is no unused field of them.
            keys = ColumnNames(remarks.UNUSED_FIELD + path for path in self._joining())
            noted[:] = [remark for remark in noted if not keys.find([remark])]
        for name in (name for name in unused if not is_empty(row[name])):
            # A prompt's template names all that the answers rest on.
            if (
                _MEDIA.find([name])
                and not (layout.text or self._source.prompt)
                and as_mark(row[name]) is None
            ):
                raise NotToLearn(remarks.MEDIA)
            noted += [] if _repeats(name, row[name], item) else [f"{remarks.UNUSED_COLUMN}{name}"]
        return item, None if (words := self._group_words(row, item)) is None else self._group_of(words)

    def _group_words(self, row: Record, item: Item) -> str | None:
        if self._group:
            if is_blank(text := as_text(self._group(self._with_first_message(row)))):
                raise Unusable(f"the group {self._group} is empty")
            return text
        if isinstance(item, Chat):
            is_fixed = "prompt" in self._given and not self._given["prompt"].paths
            return item.turns[-1].content if is_fixed else prompt_of(item.turns, self._stock)
        if isinstance(item, Labelled):
            return f"{item.text}\n\n{item.text_pair}" if item.text_pair else item.text
        return prompt_of(item.prompt, self._stock) if isinstance(item, Preference) else None

    def _joining(self) -> list[str]:
        return [*filter(None, [self._source.conversation]), *(self._group.paths if self._group else ())]

    def _with_first_message(self, row: Record) -> Record:
        """Where rows were joined into a conversation, their other columns went into its messages."""
        return {**row["messages"][0], **row} if self._source.conversation and row.get("messages") else row

    def _layout_of(self, row: Record) -> tuple[Layout | None, list[str]]:
        """And the columns that it leaves out."""
        # "conversation" may as well be an id, and "dialogue" plain text.
        not_chats = [name for name in self._chat_columns(tuple(row)) if not _may_be_chat(row[name])]
        return self._layout_for(tuple(row), *not_chats)

    def _detect(self, names: tuple[str, ...], *not_chats: str) -> tuple[Layout | None, list[str]]:
        given, columns = dict(self._given), ColumnNames(names)
        if self._source.system:
            given["system"] = Template(self._source.system, columns, lenient=True)
        dialogue = ColumnNames(not_chats).find(["dialogue"])
        if dialogue and columns.find(["summary"]) and "text" not in given:
            given.setdefault("prompt", Column(dialogue))
        layout = Detector(given, names, self._evidence, not_chats).layout(self._kind)
        layout = layout if self._rates or not layout else replace(layout, ratings=None, asks=True)
        used = {column_of(path, columns) for path in (*self._joining(), *(layout.paths if layout else ()))}
        left = (name for name in names if name not in used)
        return layout, [name for name in left if _MEDIA.find([name]) or not usual.is_bookkeeping(name)]

    def _implied(self, records: list[Record], columns: ColumnNames) -> dict[str, Field]:
        """The templates that the values call for, where the names say nothing."""
        if self._kind == ExampleKind.PREFERENCE and (ranked := _ranking(records, columns)):
            better, worse = (Template(f"{{{ranked}[{index}]}}", columns) for index in (0, 1))
            return {"chosen": better, "rejected": worse}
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
        source, whole = self._source, list(map(self._with_first_message, records))
        for key, field in (self._given | {"group": self._group}).items():
            advice.check_paths(source, key, field.paths if field else (), whole)
        layouts = Counter(layout for row in records if (layout := self._layout_of(row)[0]))
        layout = max(layouts, key=layouts.__getitem__, default=None)
        chats = layout and layout.messages
        if not layout or (isinstance(chats, Template) and not _has_chats(chats.paths[0], records)):
            raise advice.for_source(source, self._kind, records)
        may_rank = layout.completion and not source.completion and columns.find(["instruction"])
        if may_rank and (ranked := _ranking(records, columns)) and not _has_chats(ranked, records):
            better = {"completion": f"{{{ranked}[0]}}"}
            fix = f"To train on the first: {advice.as_flags(better)}\nOn both as a pair: --task dpo"
            message = f'"{ranked}" holds lists of two answers.\n{fix}\nOn the list as JSON: leave out [0].'
            raise advice.UnknownShape(source, message, better)
        return layout

    def _chats(self, records: list[Record]) -> Iterator[list[Turn]]:
        for row in records:
            with suppress(Unusable, NotToLearn, RecursionError):
                item = layout.read(row, []) if (layout := self._layout_of(row)[0]) else None
                if isinstance(item, Chat | Preference):
                    yield item.turns if isinstance(item, Chat) else item.prompt


def _templates(source: Source, columns: ColumnNames) -> dict[str, Field]:
    texts = {key: getattr(source, key) for key in TEMPLATE_KEYS}
    return {key: Template(text, columns) for key, text in texts.items() if text is not None}


def _group_template(group: str, columns: ColumnNames) -> Template:
    return Template(group if "{" in group and column_of(group, columns) is None else f"{{{group}}}", columns)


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


def _repeats(name: str, cell: Any, item: Item) -> bool:
    """Whether an unused cell only repeats the example."""
    if not isinstance(item, Chat | Preference):
        return isinstance(cell, str) and cell.strip() == item.text.strip()
    turns = item.turns if isinstance(item, Chat) else item.prompt + item.chosen
    if not isinstance(cell, str):  # Beside a pair, "messages" is as a rule a copy of the chosen side.
        return isinstance(cell, list) and len(cell) <= len(turns) and name in usual.MESSAGES
    if turns[0].role == "system" and cell.strip() in turns[0].content:
        return True
    return is_copy(cell, next((turn.content for turn in turns if turn.role == "user"), ""), turns[-1].content)


def likely_kind(source: Source, sample: Sequence[Row]) -> ExampleKind:
    """What the rows were most likely collected as."""
    records = [row for row in sample if isinstance(row, Mapping)]
    columns = columns_of(Labelling(source, records).sample(records))
    if Detector(_templates(source, columns), columns.names, Evidence()).layout(ExampleKind.PREFERENCE):
        return ExampleKind.PREFERENCE
    has_text = columns.find([*usual.LABELLED_TEXT, *(first for first, _ in usual.TEXT_PAIRS)])
    has_label = source.label is not None or (
        columns.find(usual.LABEL) and has_text and not Choices.among(columns)
    )
    has_answers = columns.find([*usual.COMPLETION, *usual.MESSAGES])
    return ExampleKind.LABELLED if has_label and not has_answers else ExampleKind.COMPLETION
