"""Words with tags, or a text with spans, as windows of tokens with a tag for each word."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

import numpy as np
import regex

from tunestream.data.encoder import Encoding
from tunestream.tasks.fields import TEXT, FieldEncoder, Role, text_in
from tunestream.text.shapes.cells import as_text, is_empty, structure
from tunestream.text.shapes.fields import Record

_WORDS, _TAGS = ("tokens", "words"), ("ner_tags", "tags", "labels", "ner", "ner_labels", "pos_tags", "upos")
_SPANS = ("spans", "entities", "ents", "annotations", "labels", "label")
_WORD = regex.compile(r"(?V1)[\w--[_\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]]+|\S")
_PREFIXED = regex.compile(r"([BIESLU])[-_](.+)")
UNTAGGED: Mapping[str, Any] = {"entities": []}


class Entity(NamedTuple):
    start: int
    end: int
    label: str


def entities_in(tags: Sequence[str]) -> list[Entity]:
    """By the tags' indices. As in conlleval, an I- that continues nothing begins an entity."""
    found: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        prefix, label = match.groups() if (match := _PREFIXED.fullmatch(tag)) else ("S", tag)
        if is_open and prefix in "IEL" and found[-1].label == label:
            found[-1] = Entity(found[-1].start, index + 1, label)
        elif tag != "O":
            found.append(Entity(index, index + 1, label))
        is_open = prefix in "BI"
    return found


class TaggedTexts(FieldEncoder):
    """A long text gives windows that overlap. Each trains and counts only its `own` words."""

    roles: ClassVar[Mapping[str, Role]] = {
        "text": Role(TEXT.keys, (*_WORDS, *TEXT.names)),
        "label": Role(("label",), (*_TAGS, *_SPANS)),
    }
    pairs = (*((words, tags) for words in _WORDS for tags in _TAGS), *(("text", spans) for spans in _SPANS))

    @cached_property
    def _whole(self) -> tuple[Any, list[int], list[int]]:
        """A tokenizer that cuts nothing, and the special tokens before and after a text."""
        backend = type(self.backend).from_str(self.backend.to_str())
        backend.no_truncation()
        probe = backend.encode("a")
        own = np.flatnonzero(np.equal(probe.special_tokens_mask, 0))
        return backend, probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    def encode_row(self, row: Record) -> list[Encoding]:
        text, word_starts, entities = read_tagged(row["text"], row["label"])
        backend, before, after = self._whole
        if not (tokens := backend.encode(text, add_special_tokens=False)).ids:
            raise ValueError("the tokenizer finds nothing in its text")
        ids, (starts_T, ends_T) = tokens.ids, np.array(tokens.offsets).T
        firsts_W = np.flatnonzero(np.diff(np.searchsorted(word_starts, ends_T - 1, "right"), prepend=-1))
        spans_W2 = np.column_stack([starts_T[firsts_W], ends_T[np.append(firsts_W[1:], len(ids)) - 1]])
        tags = ["O"] * len(firsts_W)
        for start, end, label in entities:
            words = range(spans_W2[:, 1].searchsorted(start, "right"), spans_W2[:, 0].searchsorted(end))
            for word in words:
                tags[word] = f"{'B' if word == words[0] else 'I'}-{label}"
        found = []
        for window in _windows(len(ids), self.max_length - len(before) - len(after)):
            (start, *_, stop), (first, own, past_own, past) = window, firsts_W.searchsorted(window).tolist()
            if own < past_own:
                offset = int(spans_W2[first, 0]) if first else 0
                values = {
                    "text": text[offset : spans_W2[past - 1, 1] if past < len(tags) else None],
                    "offset": offset,
                    "ids": (sequence := before + ids[start:stop] + after),
                    "firsts": (firsts_W[first:past] - start + len(before)).tolist(),
                    "spans": (spans_W2[first:past] - offset).tolist(),
                    "tags": tags[first:past],
                    "own": [own - first, past_own - first],
                }
                found.append(Encoding(values, text, len(sequence)))
        return found


def _windows(tokens: int, room: int) -> Iterator[list[int]]:
    """Where each starts, its own tokens start and stop, and it stops. An eighth on either side is context."""
    margin = 0 if tokens <= room else room // 8
    for first in range(0, tokens, step := max(1, room - 2 * margin)):
        yield np.clip([first - margin, first, first + step, first + step + margin], 0, tokens).tolist()


def read_tagged(text: Any, label: Any) -> tuple[str, list[int], list[Entity]]:
    """The text, where its words start, and its entities by characters."""
    if label is UNTAGGED and isinstance(words := structure(text, of_texts=True), list | tuple):
        label = ["O"] * len(words)
    label = structure(label, of_texts=True)
    if isinstance(label, Mapping):  # spaCy's form.
        label = label.get("entities", label)
    elif isinstance(label, str) and label.strip():
        if label.lstrip().startswith("["):
            raise ValueError(f"its list {label!r:.60} is cut short or broken")
        label = label.split()
    if isinstance(label, list | tuple) and label and not isinstance(label[0], Mapping | list | tuple):
        words = structure(text, of_texts=True)
        return _of_words(words if isinstance(words, list | tuple) else text_in(text).split(), label)
    if isinstance(text, list | tuple):
        raise ValueError("its words have no list of tags")
    text, entities = text_in(text), list[Entity]()
    for start, end, name in sorted(map(_span, () if is_empty(label) else label)):
        if not 0 <= start < end <= len(text) or text[start:end].isspace():
            raise ValueError(f"its span from {start} to {end} holds no word of its {len(text)} characters")
        if entities and start < entities[-1].end:
            raise ValueError(f"its spans overlap at character {start}, and a word can have only one tag")
        words = text[start:end]
        entities.append(Entity(end - len(words.lstrip()), start + len(words.rstrip()), name))
    return text, [word.start() for word in _WORD.finditer(text)], entities


def _span(span: Any) -> Entity:
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(span, Mapping):
            name = next(filter(None, map(span.get, ("label", "labels", "type", "tag", "entity"))), None)
            span = span.get("start", span.get("start_offset")), span.get("end", span.get("end_offset")), name
        start, end, name = span
        return Entity(int(start), int(end), text_in(name[0] if isinstance(name, list) else name).strip())
    raise ValueError(f"its span {span!r:.60} is no start, end and label")


def _of_words(cells: Sequence[Any], labels: Sequence[Any]) -> tuple[str, list[int], list[Entity]]:
    words, tags = list(map(as_text, cells)), [text_in(tag, "tag").strip() for tag in labels]
    if len(words) != len(tags):
        raise ValueError(f"it has {len(words)} words and {len(tags)} tags")
    if any(tag.lstrip("-").isdigit() for tag in tags):
        raise ValueError(
            "its tags are numbers, which don't tell entities. Name them with `transform`, as B-PER"
        )
    starts = [0, *accumulate(len(word) + 1 for word in words)]
    entities = [Entity(starts[first], starts[stop] - 1, label) for first, stop, label in entities_in(tags)]
    return text_in(" ".join(words)), starts[:-1], entities
