"""A query with its passage and perhaps negatives, or a pair of texts with a score."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data import columns as usual
from tunestream.data.encoder import Encoding
from tunestream.data.examples import RowExample
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.tasks.fields import SCORE, FieldEncoder, FieldTask, Role, number_in, text_in
from tunestream.tasks.retrieval.ranking import DEPTH
from tunestream.tasks.task import Facts, Part
from tunestream.text.shapes import UnknownShape
from tunestream.text.shapes.cells import is_empty, structure
from tunestream.text.shapes.fields import Field, Record, columns_of, records_in

if TYPE_CHECKING:
    from tunestream.data.corpus import Corpus

logger = logging.getLogger("tunestream")

_PASSAGES = ("passage", "positive", "pos", "positives", "positive_passages", "document", "doc")
QUERY = Role(("text", "prompt"), ("query", "anchor", *usual.PROMPT))
PASSAGE = Role(
    ("text_pair", "chosen", "completion"), (*_PASSAGES, "context", "chosen", "answer", *usual.TEXT)
)
_NEGATIVES = re.compile(r"(hard)?(neg|negatives?)(passages?)?\d*|rejected")


class Pairs(FieldEncoder):
    roles: ClassVar[Mapping[str, Role]] = {
        "query": QUERY,
        "passage": PASSAGE,
        "negatives": Role(("rejected",), is_required=False),
    }

    @classmethod
    def shape_of(cls, source: Source, sample: Sequence[Row]) -> str:
        is_by_name = "negatives" in cls.roles and source.rejected is None
        found = _negative_columns(columns_of(records_in(sample)).names) if is_by_name else []
        return super().shape_of(source, sample) + "".join(f', negatives "{name}"' for name in found)

    def encode_row(self, row: Record) -> list[Encoding]:
        """An example for each right passage. Queries that share one are held out together."""
        query, passages = text_in(row["query"], "query"), _texts_in(row["passage"])
        columns = ["negatives"] if "negatives" in row else _negative_columns(list(row))
        wrong = dict.fromkeys(
            text for name in columns for text in _texts_in(row[name]) if text not in passages
        )
        return [
            Encoding(values, query, links=[passage], **self.measured(query, [passage, *wrong]))
            for passage in passages or [text_in(None, "passage")]
            for values in [{"query": query, "passage": passage, "negatives": list(wrong)}]
        ]

    def measured(self, query: str, passages: list[str]) -> dict[str, Any]:
        """The example's `cost` and its `remark`."""
        sequences = self.ids([query, *passages])
        return {"cost": sum(map(len, sequences)), "remark": self.remark(sequences)}


class ScoredPairs(Pairs):
    roles: ClassVar[Mapping[str, Role]] = {"query": QUERY, "passage": PASSAGE, "label": SCORE}
    pairs = tuple(pair for pair in usual.TEXT_PAIRS if pair[0] not in usual.PROMPT)

    def encode_row(self, row: Record) -> list[Encoding]:
        query, passage = text_in(row["query"], "first text"), text_in(row["passage"], "second text")
        values = {"query": query, "passage": passage, "label": (label := number_in(row["label"]))}
        return [Encoding(values, **self.grouped(query, passage, label), **self.measured(query, [passage]))]

    def grouped(self, query: str, passage: str, label: float) -> dict[str, Any]:
        """The example's `key` and its `links`."""
        return {"key": "\n\n".join(sorted([query, passage])), "links": [query, passage]}


class Unscored(FieldEncoder):
    """For `predict`: a query with a passage, or with a list of them."""

    roles: ClassVar[Mapping[str, Role]] = {"query": QUERY, "passage": PASSAGE}
    pairs = ScoredPairs.pairs

    def encode_row(self, row: Record) -> Encoding:
        queries = [text_in(row["query"], "query")] if "query" in row else []
        given = (_items_in(row["passage"]) or [None]) if "passage" in row else []
        # An empty one is refused, since each score must stand in its passage's place.
        passages = [text_in(item, "passage") for item in given]
        is_list = bool(passages) and passages != [row["passage"]] and not isinstance(row["passage"], Mapping)
        return Encoding({"queries": queries, "passages": passages, "is_list": is_list}, "")


class UnscoredTexts(Unscored):
    """Or only one of the two, whose template alone then has to fit."""

    roles: ClassVar[Mapping[str, Role]] = {
        name: role._replace(is_required=False) for name, role in Unscored.roles.items()
    }

    @classmethod
    def fields(cls, source: Source, sample: Sequence[Row]) -> dict[str, Field]:
        for left_out in ((), PASSAGE.keys, QUERY.keys):
            with suppress(InputError):
                if found := super().fields(source.model_copy(update=dict.fromkeys(left_out)), sample):
                    return found
        return Unscored.fields(source, sample)


def by_row(examples: Sequence[RowExample], values: Iterable[Any]) -> list[dict[str, Any]]:
    """Predictions from a value for each passage, or for a lone query."""
    rest = iter(values)
    lists = ([next(rest) for _ in e.values["passages"] or e.values["queries"]] for e in examples)
    return [
        {"prediction": each if e.values["is_list"] else each[0]}
        for e, each in zip(examples, lists, strict=True)
    ]


def _negative_columns(names: Sequence[str]) -> list[str]:
    return [name for name in names if _NEGATIVES.fullmatch(usual.plain_name(name))]


def _texts_in(cell: Any) -> list[str]:
    return [text_in(text, "passage") for text in _items_in(cell) if not is_empty(text)]


def _items_in(cell: Any) -> list[Any]:
    """One text or a list. A passage may be an object with a title and a text."""
    items = found if isinstance(found := structure(cell, of_texts=True), list | tuple) else [cell]
    if isinstance(cell, str) and not all(isinstance(item, str | Mapping) for item in items):
        items = [cell]
    return [
        " ".join(filter(None, map(item.get, ("title", "text")))) if isinstance(item, Mapping) else item
        for item in items
    ]


class PairTask(FieldTask):
    """Its rows have a score if its encoder reads one, and otherwise none."""

    rows: ClassVar[type[Pairs]]
    unscored: ClassVar[type[Unscored]] = Unscored
    stand_ins: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def prediction_encoder(cls, study: Study, processor: Any) -> Unscored:
        return cls.unscored(processor, cls.max_length(study), cls.unscored.shape_of)

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        shape = super().shape(source, rows)
        if "label" in cls.rows.roles:
            cls.first_numbers(source, rows)
            return shape
        try:
            label = ScoredPairs.fields(source, rows)["label"]
        except UnknownShape:
            return shape
        raise UnknownShape(
            source,
            f"{label} may say that some passages are wrong. Scored pairs need numbers there, in every "
            "source. Or keep only the right passages, and drop it with `transform`.",
        )

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        """Whole numbers other than 0 and 1 may as well be classes."""
        numbers = cls.first_numbers(source, rows) if "label" in cls.rows.roles else set()
        return numbers <= {0, 1} or not all(map(float.is_integer, numbers))

    @classmethod
    def survey(cls, study: Study, corpus: "Corpus") -> Facts:
        for name, examples in corpus.held_out("validation").items() if "label" not in cls.rows.roles else ():
            passages = {text for e in examples for text in (e.values["passage"], *e.values["negatives"])}
            if len(passages) <= DEPTH < len(examples) / 2 and not study.validation:
                logger.warning(
                    f"{name}: whole passages are held out, so validation ranks only {len(passages)}. If new "
                    "queries will search the passages of training, make the queries' column its `group`."
                )
        return {"text_pairs": True}

    @classmethod
    def texts(cls, encoder: Any, example: RowExample) -> dict[str, str]:
        query, passage, label = map(example.values.get, ("query", "passage", "label"))
        if label is None:
            return {"prompt": str(query), "reference": str(passage)}
        return {"prompt": f"{query}\n\n{passage}", "reference": f"{label:g}"}

    @classmethod
    def as_json(cls, encoder: Any, example: RowExample) -> dict[str, Any]:
        return dict(example.values)

    @classmethod
    def as_parts(cls, encoder: Any, example: RowExample) -> list[Part]:
        if "label" in (values := example.values):
            return super().as_parts(encoder, example)
        parts = [("query: ", [(values["query"], False)]), ("passage: ", [(values["passage"], True)])]
        return parts + [("negative: ", [(text, False)]) for text in values["negatives"]]
