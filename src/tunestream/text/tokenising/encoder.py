"""Rows to examples, for one tokenizer, kind of example and `max_length`."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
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
from tunestream.text.shapes.items import Chat, Item, Labelled, NotToLearn, Text, Turn, Unusable, as_question
from tunestream.text.shard import TokenShard
from tunestream.text.tokenising.chats import ChatEncoder
from tunestream.text.tokenising.escaping import Escaper
from tunestream.text.tokenising.pieces import Draft, DraftExample, token_columns
from tunestream.text.tokenising.rendering import Renderer, with_plain_template
from tunestream.text.tokenising.template import ChatTemplate
from tunestream.text.tokenising.texts import TextEncoder
from tunestream.text.tokenising.vocabulary import Vocabulary

# Raise it with any change that gives a row other tokens, masks, groups or remarks: it renews every cache.
VERSION = 8
_FAULTS = (Unusable, UnicodeEncodeError, RecursionError)
_REASONS: dict[type, str] = {
    UnicodeEncodeError: "its text holds half a character (a lone surrogate)",
    RecursionError: "it is nested too deeply",
}


class Encoder(AnyEncoder):
    shard_class, version = TokenShard, VERSION
    describe_remark = staticmethod(remarks.describe_remark)
    describe_details = staticmethod(remarks.describe_unused)
    asks = False
    """For predictions and rewards: an example is all that a row asks, and a stand-in answer."""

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
        self.vocabulary = Vocabulary(tokenizer)
        self.has_plain_template = bool(
            tokenizer.eos_token and not (self.has_labels or tokenizer.chat_template)
        )
        if self.has_plain_template:
            tokenizer = with_plain_template(tokenizer, self.vocabulary.before == [tokenizer.bos_token_id])
        self.tokenizer = tokenizer
        """The one to save with the model: it has the chat template that is trained on."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer, self.kind, self.max_length, self.group_of, self.today)

    def for_source(self, source: Source, sample: Sequence[Row]) -> "SourceEncoder":
        return SourceEncoder(self, source, sample)

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides tokens, apart from the source and `VERSION`. Stream states hold it."""
        template, today = self.tokenizer.chat_template, ""
        if "strftime" in str(template):
            today = Renderer(self.tokenizer, self.today).attempt([Turn("user", "?")])
        parts = [self.vocabulary.identity, template, today, self.kind.value, self.max_length]
        parts += [self.group_of.__name__] * (self.group_of is not group_of)
        return xxh3_128_hexdigest(ascii(parts).encode())

    def about(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer.name_or_path, "max_length": self.max_length}

    def summary(self, kinds: Set[str]) -> dict[str, Any]:
        return {"text_pairs": remarks.TEXT_PAIRS in kinds}

    def draft(self, item: Item, noted: list[str]) -> Draft:
        if isinstance(item, Labelled):
            return self._texts.draft_labelled(item, self.escape, noted)
        if isinstance(item, Text) and self.asks:
            return self._texts.draft_opening(self.escape(item.text, noted))
        if isinstance(item, Text):
            return self._texts.draft_text(item, None if self._is_chat(item.text) else self.escape, noted)
        chats = ChatEncoder(self.template, self.vocabulary, self.max_length, self.escape, noted)
        return chats.draft_chat(item) if isinstance(item, Chat) else chats.draft_preference(item)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.vocabulary.special_tokens, self.today)

    @cached_property
    def escape(self) -> Escaper:
        """`draft` applies it to all of an item's texts."""
        tokens = self.vocabulary.special_tokens
        if not self.has_labels:
            with suppress(InputError):  # Plain text needs no template that works.
                tokens = tokens | self.template.markup.between_turns
        return Escaper(self.vocabulary.spellings, tokens)

    def verbatim(self) -> "Encoder":
        """A twin that escapes nothing, for a template with special tokens and values that are escaped."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), escape=Escaper(self.vocabulary.spellings, ()))
        return twin

    @cached_property
    def _texts(self) -> TextEncoder:
        return TextEncoder(self.vocabulary, self.max_length, self.group_of)

    def _is_chat(self, text: str) -> bool:
        with suppress(InputError):
            return bool(self.escape.pattern.search(text)) and self.template.markup.is_whole_chat(text)
        return False


class SourceEncoder:
    def __init__(self, encoder: Encoder, source: Source, sample: Sequence[Row]) -> None:
        # A special token that the source's own templates spell is meant as one.
        templates = "".join(getattr(source, key) or "" for key in (*TEMPLATE_KEYS, "system"))
        self._escape = encoder.escape if templates and encoder.escape.pattern.search(templates) else None
        self._encoder = encoder.verbatim() if self._escape else encoder
        self._shape = self._shape_of(source, sample)
        self.shape = self._shape.description
        self.identity = xxh3_128_hexdigest(ascii([VERSION, encoder.identity, self._shape.identity]).encode())

    def _shape_of(self, source: Source, sample: Sequence[Row]) -> Shape:
        encoder = self._encoder
        return Shape(source, encoder.kind, sample, encoder.group_of, rates=not encoder.asks)

    def encode(self, rows: Sequence[Row], only: Container[int] | None = None) -> TokenShard:
        noted, faults, drafts = defaultdict[int, list[str]](list), dict[int, Exception](), []
        for index, row in enumerate(rows):
            try:
                if row is not None and (draft := self._draft(row, only, noted[index])):
                    drafts.append((index, *draft))
            except NotToLearn as reason:
                noted[index].append(str(reason))
            except _FAULTS as fault:
                faults[index] = fault
        tokenised = iter(self._encoder.vocabulary.encode([text for _, _, (t, _) in drafts for text in t]))
        found: list[tuple[int, int | None, DraftExample]] = []
        for index, group, (texts, finish) in drafts:
            try:
                examples = finish([next(tokenised) for _ in texts])
                found += [(index, each.group if group is None else group, each) for each in examples]
            except _FAULTS as fault:
                faults[index] = fault
        return TokenShard(
            columns=token_columns([each for _, _, each in found]),
            costs=np.array([len(each.ids) for _, _, each in found], np.int64),
            groups=np.array([group for _, group, _ in found], np.uint64),
            rows=np.array([index for index, _, _ in found], np.int32),
            places=np.arange(len(rows)),
            labels=[each.label for _, _, each in found] if self._encoder.has_labels else None,
            skipped=sorted((index, _REASONS.get(type(fault), str(fault))) for index, fault in faults.items()),
            remarks=remarks.to_keep({row: kinds for row, kinds in noted.items() if row not in faults}),
        )

    def labels(self, rows: Sequence[Row]) -> Iterator[str]:
        """Of the rows that give a labelled text. None of them is tokenised."""
        for row in rows:
            with suppress(NotToLearn, *_FAULTS):
                if isinstance(row, Mapping) and isinstance(item := self._shape.read(row, [])[0], Labelled):
                    yield item.label

    def _draft(
        self, row: Mapping[str, Any] | BadRow, only: Container[int] | None, noted: list[str]
    ) -> tuple[int | None, Draft] | None:
        """With the row's group. None where that is not wanted."""
        if isinstance(row, BadRow):
            raise Unusable(row.reason)
        item, group = self._shape.read(self._escape(row, noted) if self._escape else row, noted)
        draft = self._encoder.draft(as_question(item) if self._encoder.asks else item, noted)
        "".join(draft[0]).encode()  # Half a surrogate pair would fail the tokenizer's whole batch.
        if only is None or group is None or group in only:
            return group, draft
        noted.clear()
        return None
