"""Rows to examples, for one tokenizer, kind of example and `max_length`."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from xxhash import xxh3_128_hexdigest

from tunestream.config.source import Source
from tunestream.data.encoder import Encoder as AnyEncoder
from tunestream.data.groups import Grouping, group_of
from tunestream.data.rows import BadRow, Row
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.examples import ExampleKind
from tunestream.text.shapes import Shape
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.text.shapes.items import Chat, Item, Labelled, NotToLearn, Preference, Text, Turn, Unusable
from tunestream.text.shapes.unused import describe_unused
from tunestream.text.shard import TokenShard
from tunestream.text.tokenising.chats import ChatEncoder
from tunestream.text.tokenising.escaping import Escaper
from tunestream.text.tokenising.pieces import Draft, ShardBuilder
from tunestream.text.tokenising.plain import with_plain_template
from tunestream.text.tokenising.rendering import Renderer
from tunestream.text.tokenising.template import ChatTemplate
from tunestream.text.tokenising.texts import TextEncoder
from tunestream.text.tokenising.vocabulary import vocabulary_of

# Raise it with any change that gives a row other tokens, masks, groups or remarks: it renews every cache.
VERSION = 7
_FAULTS = (Unusable, UnicodeEncodeError, RecursionError)


class Encoder(AnyEncoder):
    shard_class, version = TokenShard, VERSION

    def __init__(
        self,
        tokenizer: Any,
        kind: ExampleKind = ExampleKind.COMPLETION,
        max_length: int = 1024,
        group_of: Grouping = group_of,
        today: datetime | None = None,
    ) -> None:
        """`today` is the date for a chat template that writes one."""
        self.today = today or datetime.now()
        self.kind, self.max_length, self.group_of = ExampleKind(kind), max_length, group_of
        self.has_labels, self.passage_bytes = kind == ExampleKind.LABELLED, max(16384, 16 * max_length)
        self.vocabulary = vocabulary_of(tokenizer)
        self.has_plain_template = bool(
            kind != ExampleKind.LABELLED and not tokenizer.chat_template and tokenizer.eos_token
        )
        if self.has_plain_template:
            tokenizer = with_plain_template(tokenizer, self.vocabulary.before == [tokenizer.bos_token_id])
        self.tokenizer = tokenizer
        """The one to save with the model: it has the chat template that is trained on."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.tokenizer, self.kind, self.max_length, self.group_of, self.today)

    def for_source(self, source: Source, sample: Sequence[Row]) -> "SourceEncoder":
        """Finds the source's shape from its first rows, or raises InputError."""
        return SourceEncoder(self, source, sample)

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides tokens, apart from the source and `VERSION`. Stream states hold it."""
        template = self.tokenizer.chat_template
        today = self._render.attempt([Turn("user", "?")]) if "strftime" in str(template) else ""
        parts = [self.vocabulary.identity, template, today, self.kind.value, self.max_length]
        parts += [self.group_of.__name__] * (self.group_of is not group_of)
        return xxh3_128_hexdigest(ascii(parts).encode())

    def about(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.name_or_path, "max_length": self.max_length}

    def summary(self, kinds: Set[str]) -> dict[str, Any]:
        return {"text_pairs": remarks.TEXT_PAIRS in kinds}

    def describe_remark(self, kind: str, count: int, where: str) -> str:
        return remarks.describe_remark(kind, count, where)

    def describe_details(self, places: Mapping[str, int], locate: Callable[[int], str]) -> Iterator[str]:
        return describe_unused(places, locate)

    def draft(self, item: Item, noted: list[str]) -> Draft:
        if isinstance(item, Chat):
            return self._chats.draft_chat(item, noted)
        if isinstance(item, Preference):
            return self._chats.draft_preference(item, noted)
        if isinstance(item, Text):
            return self._texts.draft_text(item, noted)
        return self._texts.draft_labelled(item, noted)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.vocabulary, self._render)

    @cached_property
    def escape(self) -> Escaper:
        """`draft` applies it to all of an item's texts."""
        tokens = self.vocabulary.special_tokens
        if self.kind != ExampleKind.LABELLED:
            with suppress(InputError):  # Plain text needs no template that works.
                tokens = tokens | self.template.markup.between_turns
        return Escaper(self.vocabulary.spellings, tokens)

    def verbatim(self) -> "Encoder":
        """A twin that escapes nothing, for a template with special tokens and values that are escaped."""
        twin = object.__new__(type(self))
        vars(twin).update(
            (key, value) for key, value in vars(self).items() if key not in ("_chats", "_texts")
        )
        twin.escape = Escaper(self.vocabulary.spellings, ())
        return twin

    @cached_property
    def _render(self) -> Renderer:
        return Renderer(self.tokenizer, self.today)

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.template, self.vocabulary, self.max_length, self.escape)

    @cached_property
    def _texts(self) -> TextEncoder:
        return TextEncoder(self.vocabulary, self.max_length, self.group_of, self.escape, self._is_chat)

    def _is_chat(self, text: str) -> bool:
        with suppress(InputError):
            return self.template.markup.is_whole_chat(text)
        return False


class SourceEncoder:
    """Safe to use from several threads."""

    def __init__(self, encoder: Encoder, source: Source, sample: Sequence[Row]) -> None:
        # A special token that the source's own templates spell is meant as one.
        templates = "".join(getattr(source, key) or "" for key in (*TEMPLATE_KEYS, "system"))
        self._escape = encoder.escape if templates and encoder.escape.pattern.search(templates) else None
        self._encoder = encoder.verbatim() if self._escape else encoder
        self._shape = Shape(source, encoder.kind, sample, encoder.group_of)
        self.shape = self._shape.description
        self.identity = xxh3_128_hexdigest(ascii([VERSION, encoder.identity, self._shape.identity]).encode())
        """A hash of all that decides which tokens a row gives."""

    def encode(self, rows: Sequence[Row], only: Container[int] | None = None) -> TokenShard:
        builder = ShardBuilder(self._encoder.kind, len(rows))
        texts: list[str] = []
        waiting = []
        for index, row in enumerate(rows):
            if row is None:
                continue
            noted: list[str] = []
            try:
                group, (needed, finish) = self._draft(row, noted)
            except NotToLearn as reason:
                builder.note(index, [*noted, str(reason)])
                continue
            except _FAULTS as fault:
                builder.skip(index, _reason(fault))
                continue
            if only is not None and group is not None and group not in only:
                continue
            waiting.append((index, group, noted, finish, len(texts), len(texts) + len(needed)))
            texts += needed
        tokenised = self._encoder.vocabulary.encode(texts) if texts else []
        for index, group, noted, finish, start, stop in waiting:
            try:
                pieces = finish(tokenised[start:stop])
            except _FAULTS as fault:
                builder.skip(index, _reason(fault))
                continue
            for piece in pieces:
                builder.add(index, group, piece)
            if noted:
                builder.note(index, noted)
        return builder.build()

    def labels(self, rows: Sequence[Row]) -> Iterator[str]:
        """Of the rows that give a labelled text. None of them is tokenised."""
        for row in rows:
            with suppress(NotToLearn, *_FAULTS):
                if isinstance(row, Mapping) and isinstance(item := self._shape.read(row, [])[0], Labelled):
                    yield item.label

    def _draft(self, row: Mapping[str, Any] | BadRow, noted: list[str]) -> tuple[int | None, Draft]:
        if isinstance(row, BadRow):
            raise Unusable(row.reason)
        item, group = self._shape.read(self._escape(row, noted) if self._escape else row, noted)
        draft = self._encoder.draft(item, noted)
        for text in draft[0]:
            if not text.isascii():
                text.encode()  # Half a surrogate pair would fail the tokenizer's whole batch.
        return group, draft


def _reason(fault: Exception) -> str:
    if isinstance(fault, UnicodeEncodeError):
        return "its text holds half a character (a lone surrogate)"
    return "it is nested too deeply" if isinstance(fault, RecursionError) else str(fault)
