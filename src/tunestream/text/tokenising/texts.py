"""Plain text and labelled text to tokens. Plain text is split, and none of it is lost."""

import re
from collections.abc import Iterator, Sequence

from tunestream.data.groups import Grouping
from tunestream.data.rows import Passage
from tunestream.errors import InputError
from tunestream.text import remarks
from tunestream.text.shapes.items import Labelled, Parts, Text, Unusable
from tunestream.text.tokenising.escaping import Escaper
from tunestream.text.tokenising.pieces import Draft, DraftExample
from tunestream.text.tokenising.vocabulary import Tokenised, Vocabulary, most_characters

# Each finds the last of its kind: the end of a paragraph, a line, a sentence, a word.
_BREAKS = [
    re.compile(f"(?s:.*){end}")
    for end in (r"\n[ \t\r]*\n", r"\n", r"(?:[.!?][\"'”’)]?(?=\s)|[。！？])", r"\S(?=\s)")
]


class TextEncoder:
    def __init__(self, vocabulary: Vocabulary, max_length: int, group_of: Grouping) -> None:
        self._vocabulary, self._group_of, self._unescaped = (
            vocabulary,
            group_of,
            vocabulary.spellings.unescaped,
        )
        self._before = vocabulary.before
        self._end = vocabulary.after or ([] if vocabulary.eos_id is None else [vocabulary.eos_id])
        self._wrapping = ["".join(vocabulary.added.get(i, "") for i in s) for s in (self._before, self._end)]
        self._room, self._part_size = max_length - len(self._before), most_characters(max_length)
        if self._room < len(self._end) + 1:
            raise InputError(f"A max_length of {max_length} leaves no room for text. Raise it.")

    def draft_labelled(self, item: Labelled, escape: Escaper, noted: list[str]) -> Draft:
        escaped = [escape(text[: self._part_size], noted) for text in (item.text, item.text_pair) if text]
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

    def draft_text(self, item: Text, escape: Escaper | None, noted: list[str]) -> Draft:
        text, is_passage = item.text, isinstance(item.text, Passage)
        # A text that was saved with its own BOS or EOS gets no second one.
        opening, closing = ("", "") if is_passage else self._wrapping
        opening = opening if text.startswith(opening) and text != opening else ""
        closing = closing if text.removeprefix(opening).rstrip().endswith(closing) else ""
        text = (text.rstrip() if closing else text).removeprefix(opening).removesuffix(closing)
        parts = list(self._parts((escape(text, noted) if escape else text) + closing))

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            examples: list[DraftExample] = []
            offset = len(opening)
            for tokens in tokenised:
                end = self._end if tokens is tokenised[-1] and not is_passage else []
                examples += self._passages(tokens, end, _masked_tokens(item.parts, offset, tokens))
                offset += len(tokens.text)
            if not examples and not is_passage:
                raise Unusable("its text is too short to train on")
            return examples

        return parts, finish

    def draft_opening(self, text: str) -> Draft:
        """A text to be continued: as much of its end as fits, and a stand-in for the next token."""

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            ids = self._before + tokenised[0].ids[1 - self._room :]
            return [DraftExample([*ids, *(self._end[-1:] or ids[-1:])], [(len(ids), len(ids) + 1)], 0)]

        return [text], finish

    def _parts(self, text: str) -> Iterator[str]:
        start, size = 0, self._part_size
        while len(text) - start > 2 * size:
            stop = next(_breaks(text, start + size // 2, start + size), start + size)
            yield text[start:stop]
            start = stop
        yield text[start:]

    def _passages(self, tokens: Tokenised, end: list[int], masked: set[int]) -> Iterator[DraftExample]:
        text, ids = tokens.text, tokens.ids
        ids = ids + end if ids and ids[-len(end) :] != end else ids
        start = position = 0
        while start < len(ids):
            stop = len(ids) if len(ids) - start <= self._room else self._cut(tokens, start, len(ids))
            following = tokens.token_to_chars(stop)[0] if stop < len(tokens.ids) else len(text)
            passage = self._before + ids[start:stop]
            runs, shift = [(1, len(passage))], start - len(self._before)
            if masked:
                runs = [(at, at + 1) for at in range(1, len(passage)) if at + shift not in masked]
            if len(passage) > 1 and runs:
                yield DraftExample(passage, runs, self._group_of(self._unescaped(text[position:following])))
            start, position = stop, following

    def _cut(self, tokens: Tokenised, start: int, total: int) -> int:
        """The token that the next passage starts with. Neither side is left with a lone token."""
        limit = max(start + 1, min(start + self._room, total - 2, len(tokens.ids) - 1))
        first, last = tokens.token_to_chars(start)[0], tokens.token_to_chars(limit)[0]
        first = last - len(tokens.text[first:last].lstrip())
        for position in _breaks(tokens.text, first, last + 1):
            index = tokens.token_at(position)
            if index < limit and tokens.token_to_chars(index)[0] < position:
                index += 1
            if start + 1 < index <= limit:
                return index
        whole_character = tokens.token_at(last)
        return whole_character if start + 1 < whole_character <= limit else limit


def _masked_tokens(parts: Parts, offset: int, tokens: Tokenised) -> set[int]:
    """Of a text that starts `offset` characters into `parts`."""
    masked: set[int] = set()
    start = -offset
    for words, trained in parts:
        if not trained:
            edges = max(0, start), max(0, start + len(words.rstrip(" ")))
            masked.update(range(*map(tokens.token_at, edges)))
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
