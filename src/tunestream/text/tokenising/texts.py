"""Plain text and labelled text to tokens. Plain text is split, and none of it is lost."""

import re
from collections.abc import Callable, Iterator, Sequence

from tunestream.data.groups import Grouping
from tunestream.data.rows import Passage
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.shapes.items import Labelled, Parts, Text, Unusable
from tunestream.text.tokenising.escaping import Escaper
from tunestream.text.tokenising.pieces import Draft, DraftExample
from tunestream.text.tokenising.vocabulary import Tokenised, Vocabulary, most_characters, token_at

# Each finds the last of its kind: the end of a paragraph, a line, a sentence, a word.
_BREAKS = [
    re.compile(f"(?s:.*){end}")
    for end in (r"\n[ \t\r]*\n", r"\n", r"(?:[.!?][\"'”’)]?(?=\s)|[。！？])", r"\S(?=\s)")
]


class TextEncoder:
    def __init__(
        self,
        vocabulary: Vocabulary,
        max_length: int,
        group_of: Grouping,
        escape: Escaper,
        is_chat: Callable[[str], bool],
    ) -> None:
        self._escape, self._is_chat, self._unescaped = escape, is_chat, vocabulary.spellings.unescaped
        self._vocabulary, self._group_of = vocabulary, group_of
        self._before = vocabulary.before
        self._end = vocabulary.after or ([] if vocabulary.eos_id is None else [vocabulary.eos_id])
        self._wrapping = [
            "".join(vocabulary.added.get(i, "") for i in ids) for ids in (self._before, self._end)
        ]
        self._room = max_length - len(self._before)
        self._part_size = most_characters(max_length)
        if self._room < len(self._end) + 1:
            raise InputError(f"A max_length of {max_length} leaves no room for text. Raise it.")

    def draft_labelled(self, item: Labelled, noted: list[str]) -> Draft:
        escaped = [self._escape(t[: self._part_size], noted) for t in (item.text, item.text_pair) if t]
        texts = list(map(self._unescaped, escaped))  # `eval` shows these.
        between, after = self._vocabulary.between if item.text_pair else [], self._vocabulary.after
        room, label = self._room - len(between) - len(after), self._unescaped(item.label)

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            tokenised = tokenised if texts == escaped else self._vocabulary.encode(escaped)
            first, second = tokenised[0].ids, tokenised[1].ids if item.text_pair else []
            if not first:
                raise Unusable("the tokenizer finds nothing in its text")
            if len(first) + len(second) > room:  # The longer text is cut first.
                noted.append(remarks.CUT)
                half = room // 2 if len(first) > len(second) else room - room // 2
                second = second[: max(half, room - len(first))]
                first = first[: room - len(second)]
            return [DraftExample(self._before + first + between + second + after, [], label=label)]

        return texts, finish

    def draft_text(self, item: Text, noted: list[str]) -> Draft:
        is_chat = self._escape.pattern.search(item.text) and self._is_chat(item.text)
        item = self._without_wrapping(item)
        if not is_chat:
            text, closing = item.text, self._wrapping[1]
            if closing and text.endswith(closing) and not isinstance(text, Passage):
                item = Text(self._escape(text.removesuffix(closing), noted) + closing, item.parts)
            else:
                item = Text(self._escape(text, noted), item.parts)
        parts = list(self._parts(item.text))
        end = [] if isinstance(item.text, Passage) else self._end

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            examples: list[DraftExample] = []
            offset = 0
            for number, (text, tokens) in enumerate(zip(parts, tokenised, strict=True), 1):
                masked = _masked_tokens(item.parts, offset, text, tokens)
                examples += self._passages(text, tokens, end if number == len(parts) else [], masked)
                offset += len(text)
            if not examples and not isinstance(item.text, Passage):
                raise Unusable("its text is too short to train on")
            return examples

        return parts, finish

    def _without_wrapping(self, item: Text) -> Text:
        """A text that was saved with its own BOS or EOS gets no second one."""
        text, (opening, closing) = item.text, self._wrapping
        if opening and text.startswith(opening) and text != opening:
            text = text.removeprefix(opening)
        if closing and text.rstrip().endswith(closing):
            text = text.rstrip()
        if text == item.text or isinstance(item.text, Passage):
            return item
        parts = item.parts and ((item.parts[0][0].removeprefix(opening), item.parts[0][1]), *item.parts[1:])
        return Text(text, parts)

    def _parts(self, text: str) -> Iterator[str]:
        start, size = 0, self._part_size
        while len(text) - start > 2 * size:
            stop = next(_breaks(text, start + size // 2, start + size), start + size)
            yield text[start:stop]
            start = stop
        yield text[start:]

    def _passages(
        self, text: str, tokens: Tokenised, end: list[int], masked: set[int]
    ) -> Iterator[DraftExample]:
        ids = tokens.ids
        if ids and ids[-len(end) :] != end:
            ids += end
        start = position = 0
        while start < len(ids):
            stop = len(ids) if len(ids) - start <= self._room else self._cut(text, tokens, start, len(ids))
            following = tokens.token_to_chars(stop)[0] if stop < len(tokens) else len(text)
            passage = self._before + ids[start:stop]
            runs, shift = [(1, len(passage))], start - len(self._before)
            if masked:
                runs = [(at, at + 1) for at in range(1, len(passage)) if at + shift not in masked]
            if len(passage) > 1 and runs:
                yield DraftExample(passage, runs, self._group_of(self._unescaped(text[position:following])))
            start, position = stop, following

    def _cut(self, text: str, tokens: Tokenised, start: int, total: int) -> int:
        """The token that the next passage starts with. Neither side is left with a lone token."""
        limit = max(start + 1, min(start + self._room, total - 2, len(tokens) - 1))
        first, last = tokens.token_to_chars(start)[0], tokens.token_to_chars(limit)[0]
        first = last - len(text[first:last].lstrip())
        for position in _breaks(text, first, last + 1):
            index = token_at(tokens, position, len(text))
            if index < limit and tokens.token_to_chars(index)[0] < position:
                index += 1
            if start + 1 < index <= limit:
                return index
        whole_character = token_at(tokens, last, len(text))
        return whole_character if start + 1 < whole_character <= limit else limit


def _masked_tokens(parts: Parts, offset: int, text: str, tokens: Tokenised) -> set[int]:
    """Of a `text` that starts `offset` characters into `parts`."""
    masked: set[int] = set()
    start = -offset
    for words, trained in parts:
        if not trained:
            edges = max(0, start), max(0, start + len(words.rstrip(" ")))
            masked.update(range(*(token_at(tokens, edge, len(text)) for edge in edges)))
        start += len(words)
    return masked


def _breaks(text: str, start: int, stop: int) -> Iterator[int]:
    """Places to cut between `start` and `stop`, the best first."""
    for pattern in _BREAKS:
        match = pattern.match(text, start, stop)
        if match and match.end() == stop:
            match = pattern.match(text, start, stop - 1)
        if match:
            yield match.end()
