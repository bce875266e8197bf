"""A task whose rows the text layer reads."""

from collections.abc import Sequence
from typing import Any, ClassVar

from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.columns import QUESTION
from tunestream.data.groups import Grouping, group_of
from tunestream.data.rows import Row
from tunestream.store.records import PLAIN_TEXT
from tunestream.tasks.task import Task
from tunestream.text import remarks
from tunestream.text.examples import Example, ExampleKind
from tunestream.text.shapes import Shape, likely_kind
from tunestream.text.shapes.fields import columns_of, records_in
from tunestream.text.shapes.items import Item
from tunestream.text.tokenising import Encoder
from tunestream.text.tokenising.pieces import DraftExample
from tunestream.train.prefix_tree import Ids


class TextTask(Task[Example]):
    reads: ClassVar[ExampleKind]

    @classmethod
    def encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> Encoder:
        return Encoder(processor, cls.reads, max_length, group_of)

    @classmethod
    def prediction_encoder(cls, study: Study, processor: Any) -> Encoder:
        encoder = cls.encoder(processor, cls.prompt_length(study), group_of)
        encoder.asks = True
        return encoder

    @classmethod
    def prompt_length(cls, study: Study) -> int:
        """The most tokens of a row to predict."""
        return cls.max_length(study)

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        is_plain = cls.shape(source, rows).startswith(PLAIN_TEXT)
        has_queries = is_plain and not source.text and columns_of(records_in(rows)).find(QUESTION)
        return likely_kind(source, rows) == cls.reads and not has_queries

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        return Shape(source, cls.reads, rows).description

    @classmethod
    def token_ids(cls, examples: Sequence[Example]) -> list[Ids]:
        return [example.tokens.ids for example in examples]


def encode_one(encoder: Encoder, item: Item) -> tuple[list[DraftExample], bool]:
    """Its examples, and whether it had to be cut."""
    noted: list[str] = []
    texts, finish = encoder.draft(item, noted)
    return finish(encoder.vocabulary.encode(texts)), remarks.CUT in noted
