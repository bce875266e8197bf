"""Rows as prompts. Each keeps its columns, for the rewards to read."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from tunestream.config.source import Source
from tunestream.data import columns as usual
from tunestream.data.cache.folder import key_of
from tunestream.data.groups import Grouping, group_of
from tunestream.data.rows import Row
from tunestream.tasks.language.decoding import split_at_answer
from tunestream.text.examples import Example, ExampleKind
from tunestream.text.shapes import Shape, advice
from tunestream.text.shapes.cells import as_text
from tunestream.text.shapes.fields import Column, Record, Template, columns_of, peek, records_in
from tunestream.text.shapes.items import Chat
from tunestream.text.shapes.layout import Layout
from tunestream.text.shapes.messages import messages_in
from tunestream.text.shard import TokenShard
from tunestream.text.tokenising.encoder import Encoder, SourceEncoder
from tunestream.train.prefix_tree import Ids

_STAND_IN = "?"
"""The answer that each row is read with, so that its prompt is found as in supervised training."""
_REFERENCES = (
    *("answer", "ground_truth", "reference", "expected", "solution"),
    *("completion", "response", "output", "target", "label"),
)


@dataclass(frozen=True, slots=True)
class Prompt(Example):
    stored: str = "{}"

    @property
    def ids(self) -> Ids:
        return split_at_answer(self.tokens)[0]

    @property
    def parts(self) -> dict[str, Any]:
        """Its `row`, its `messages`, its `reference` or None, and whether the row `is_chat`. A new copy."""
        return dict(json.loads(self.stored))


class PromptShard(TokenShard):
    def example(self, index: int, source: str) -> Prompt:
        example = super().example(index, source)
        return Prompt(source, example.tokens, example.group, stored=self.columns["stored"][index].as_py())


class PromptShape(Shape):
    """It finds the prompt as for supervised training, but a column named "prompt" is the whole of it."""

    def __init__(self, source: Source, sample: Sequence[Row], group_of: Grouping = group_of) -> None:
        self._columns = columns = columns_of(records := records_in(sample))
        given, name = source.completion or source.label, columns.find(_REFERENCES)
        self._reference = Template(given, columns) if given else name and Column(name)
        advice.check_paths(source, "completion", self._reference.paths if self._reference else (), records)
        prompt = source.prompt or source.text or ("prompt" if "prompt" in columns.names else None)
        if records and not (prompt or columns.find([*usual.PROMPT, *usual.MESSAGES])):
            message = f"no prompt column among {advice.listed(columns.names)}.\nName one, as in: --prompt "
            raise advice.UnknownShape(source, message + '"{COLUMN}"', {"prompt": "{COLUMN}"})
        keys = {"prompt": prompt, "completion": _STAND_IN, "text": None, "label": None}
        super().__init__(
            source.model_copy(update=keys), ExampleKind.COMPLETION, sample, group_of, rates=False
        )
        own = f", reference {self._reference}" if self._reference else ""
        self.description = self.description.replace(f', completion "{_STAND_IN}"', own)
        self.identity += [self.description, *columns.names]

    def _detect(self, names: tuple[str, ...], *not_chats: str) -> tuple[Layout | None, list[str]]:
        """A reward may read any column, so only media is unused."""
        layout, unused = super()._detect(names, *not_chats)
        return layout, usual.ColumnNames(unused).each(usual.MEDIA)

    def stored(self, row: Record) -> str:
        chat, _ = self.read(row, [])
        assert isinstance(chat, Chat)
        *asked, last = chat.turns
        field, reference = self._reference, None if last.content == _STAND_IN else last.content
        if field and all(peek(row, path) is not None for path in field.paths):
            reference = as_text(field(row))
        parts = {
            "row": dict.fromkeys(self._columns.names) | dict(row),
            "messages": [{"role": turn.role, "content": turn.content} for turn in asked],
            "reference": reference,
            "is_chat": any(messages_in(row.get(name)) for name in ("prompt", *usual.MESSAGES)),
        }
        return json.dumps(parts, default=str)


class PromptEncoder(Encoder):
    shard_class, asks = PromptShard, True

    @cached_property
    def identity(self) -> str:
        return key_of(super().identity, "prompts")

    def for_source(self, source: Source, sample: Sequence[Row]) -> SourceEncoder:
        return _PromptsOfSource(self, source, sample)


class _PromptsOfSource(SourceEncoder):
    _shape: PromptShape

    def _shape_of(self, source: Source, sample: Sequence[Row]) -> PromptShape:
        return PromptShape(source, sample, self._encoder.group_of)

    def encode(self, rows: Sequence[Row], only: Container[int] | None = None) -> TokenShard:
        shard = super().encode(rows, only)
        stored = [self._shape.stored(row) for index in shard.rows if isinstance(row := rows[index], Mapping)]
        columns: dict[str, Any] = {
            "columns": {**shard.columns, "stored": pa.array(stored, pa.large_string())}
        }
        return PromptShard(**vars(shard) | columns)
