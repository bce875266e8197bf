"""Plain text and labelled text to tokens. Plain text is split, and none of it is lost."""

import re
from collections.abc import Iterator, Sequence

from tunestream.data.shapes.groups import group_of
from tunestream.data.shapes.items import Labelled, Passage, Text, Unusable
from tunestream.data.tokenising import remarks
from tunestream.data.tokenising.pieces import Draft, DraftExample
from tunestream.data.tokenising.vocabulary import Tokenised, Vocabulary, most_characters, token_at
from tunestream.errors import InputError

# Each finds the last of its kind: the end of a paragraph, a line, a sentence, a word.
_BREAKS = [
    re.compile(f"(?s:.*){end}")
    for end in (r"\n[ \t\r]*\n", r"\n", r"(?:[.!?][\"'”’)]?(?=\s)|[。！？])", r"\S(?=\s)")
]


class TextEncoder:
    def __init__(self, vocabulary: Vocabulary, max_length: int) -> None:
        self._vocabulary = vocabulary
        self._before = vocabulary.before
        self._end = vocabulary.after or ([] if vocabulary.eos_id is None else [vocabulary.eos_id])
        self._room = max_length - len(self._before)
        self._part_size = most_characters(max_length)
        if self._room < len(self._end) + 1:
            raise InputError(f"A max_length of {max_length} leaves no room for text. Raise it.")

    def draft_labelled(self, item: Labelled, noted: list[str]) -> Draft:
        self._note_special_tokens(item.text, noted)
        after = self._vocabulary.after
        room = self._room - len(after)

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            ids = tokenised[0].ids
            if not ids:
                raise Unusable("the tokenizer finds nothing in its text")
            if len(ids) > room:
                noted.append(remarks.CUT)
            return [DraftExample(self._before + ids[:room] + after, [], label=item.label)]

        return [item.text[: self._part_size]], finish

    def draft_text(self, item: Text, noted: list[str]) -> Draft:
        self._note_special_tokens(item.text, noted)
        parts = list(self._parts(item.text))
        end = [] if isinstance(item.text, Passage) else self._end

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            examples: list[DraftExample] = []
            for number, (text, tokens) in enumerate(zip(parts, tokenised, strict=True), 1):
                examples += self._passages(text, tokens, end if number == len(parts) else [])
            if not examples and not isinstance(item.text, Passage):
                raise Unusable("its text is too short to train on")
            return examples

        return parts, finish

    def _note_special_tokens(self, text: str, noted: list[str]) -> None:
        if self._vocabulary.special_pattern.search(text):
            noted.append(remarks.SPECIAL_TOKENS)

    def _parts(self, text: str) -> Iterator[str]:
        start, size = 0, self._part_size
        while len(text) - start > 2 * size:
            stop = next(_breaks(text, start + size // 2, start + size), start + size)
            yield text[start:stop]
            start = stop
        yield text[start:]

    def _passages(self, text: str, tokens: Tokenised, end: list[int]) -> Iterator[DraftExample]:
        ids = tokens.ids
        if ids and ids[-len(end) :] != end:
            ids += end
        start = position = 0
        while start < len(ids):
            stop = len(ids) if len(ids) - start <= self._room else self._cut(text, tokens, start, len(ids))
            following = tokens.token_to_chars(stop)[0] if stop < len(tokens) else len(text)
            passage = self._before + ids[start:stop]
            if len(passage) > 1:
                yield DraftExample(passage, [(1, len(passage))], group_of(text[position:following]))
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


def _breaks(text: str, start: int, stop: int) -> Iterator[int]:
    """Places to cut between `start` and `stop`, the best first."""
    for pattern in _BREAKS:
        match = pattern.match(text, start, stop)
        if match and match.end() == stop:
            match = pattern.match(text, start, stop - 1)
        if match:
            yield match.end()
