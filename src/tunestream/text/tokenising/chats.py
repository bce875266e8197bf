"""Chats and preference pairs to tokens, within `max_length`."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from tunestream.text import remarks
from tunestream.text.shapes.items import Chat, Preference, Tools, Turn, Unusable, untrained
from tunestream.text.tokenising.escaping import Escaper
from tunestream.text.tokenising.pieces import Draft, DraftExample
from tunestream.text.tokenising.template import ChatTemplate
from tunestream.text.tokenising.vocabulary import Tokenised, Vocabulary, most_characters, token_at
from tunestream.text.tokenising.windows import Exchanges, shortenings


class _PendingChat(NamedTuple):
    """A rendered chat whose prefix, which many chats share, is already tokenised."""

    prefix: list[int]
    text: str
    spans: list[tuple[int, int]]
    prefix_length: int
    thinks: bool = False

    def example(self, tokenised: Tokenised) -> DraftExample:
        """A token is trained if any of its characters is."""
        prefix, text, spans, prefix_length, _ = self
        runs, stop = [], 1
        for first, last in spans:
            first, last = first - prefix_length, last - prefix_length
            start = max(stop, len(prefix) + _first_token(tokenised, text, first))
            closing = tokenised.char_to_token(last - 1)
            after = token_at(tokenised, last, len(text))
            stop = max(start, len(prefix) + (after + 1 if closing == after else after))
            if start < stop:
                runs.append((start, stop))
        return DraftExample(prefix + tokenised.ids, runs)


def _first_token(tokenised: Tokenised, text: str, position: int) -> int:
    index = token_at(tokenised, position, len(text))
    if text[position].isspace() and index < len(tokenised):
        # A header's last token may include the spaces after it. That doesn't make it part of the answer.
        start, stop = tokenised.token_to_chars(index)
        if text[start:position].strip() and not text[position:stop].strip():
            return index + 1
    return index


class ChatEncoder:
    def __init__(
        self, template: ChatTemplate, vocabulary: Vocabulary, max_length: int, escape: Escaper
    ) -> None:
        self._template, self._vocabulary, self._max_length = template, vocabulary, max_length
        self._escape = escape
        self._last_token = lru_cache(maxsize=64)(lambda text: vocabulary.encode([text])[0].ids[-1:])
        self._most_characters = most_characters(max_length)

    def draft_chat(self, chat: Chat, noted: list[str]) -> Draft:
        chat = self._as_text(chat, noted)
        pending = self._render(chat.turns, chat.tools, noted)
        # A huge chat is tokenised a part at a time. Its start only tells how long the parts can be.
        sample = pending.text[: self._most_characters]

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            is_whole = len(sample) == len(pending.text) and remarks.BY_ANSWER not in noted
            if is_whole and self._fits(example := self._example(pending, tokenised[0], noted)):
                return [example if len(example.ids) <= self._max_length else self._cut(example)]
            tokens = len(pending.prefix) + len(tokenised[0]) * len(pending.text) // len(sample)
            return self._split(Chat(self._clipped(chat.turns), chat.tools), max(1, tokens), noted)

        return [sample], finish

    def draft_preference(self, pair: Preference, noted: list[str]) -> Draft:
        chats = [self._as_text(Chat(pair.prompt + side, pair.tools), noted) for side in pair[1:3]]
        chosen, rejected = (self._clipped(chat.turns) for chat in chats)
        asked = len(chosen) - len(pair.chosen)
        pair = Preference(chosen[:asked], chosen[asked:], rejected[asked:], chats[0].tools)
        sides = [self._render(pair.prompt + side, pair.tools, noted) for side in (pair.chosen, pair.rejected)]
        if remarks.BY_ANSWER in noted:
            raise Unusable(
                "a side has several answers, and the chat template shows only the last as it is served. "
                "End each side with its first answer"
            )

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            examples = [self._example(*each, noted) for each in zip(sides, tokenised, strict=True)]
            return self._fit_pair(pair, examples, noted)

        return [side.text for side in sides], finish

    def _as_text(self, chat: Chat, noted: list[str]) -> Chat:
        turns = self._template.markup.unwrapped(chat.turns, noted)
        search = self._escape.pattern.search
        for turn in turns:
            if chat.tools or turn.calls or turn.details or search(turn.content):
                return Chat(self._escape(turns, noted), self._escape(chat.tools, noted))
        return chat if turns is chat.turns else Chat(turns, chat.tools)

    def _render(self, turns: list[Turn], tools: Tools, noted: list[str]) -> _PendingChat:
        text, spans, prefix_end, thinks = self._template.render(turns, tools, noted)
        prefix_length, prefix = self._vocabulary.encode_prefix(text[:prefix_end])
        return _PendingChat(prefix, text[prefix_length:], spans, prefix_length, thinks)

    def _encode(self, turns: list[Turn], tools: Tools, noted: list[str]) -> DraftExample:
        pending = self._render(turns, tools, [])
        return self._example(pending, self._vocabulary.encode([pending.text])[0], noted)

    def _example(self, pending: _PendingChat, tokenised: Tokenised, noted: list[str]) -> DraftExample:
        """A server tokenises the prompt alone, so "<think>\\n" must not merge with a line break after it."""
        cuts = list(self._merged(pending, tokenised)) if pending.thinks else []
        if not cuts:
            return pending.example(tokenised)
        ids, shift = pending.prefix, pending.prefix_length
        runs: list[tuple[int, int]] = []
        for start, stop in pairwise([0, *cuts, len(pending.text)]):
            text, spans = pending.text[start:stop], [s for s in pending.spans if start <= s[0] - shift < stop]
            piece = _PendingChat(ids, text, spans, shift + start).example(self._vocabulary.encode([text])[0])
            ids, runs = piece.ids, runs + piece.runs
        if ids != pending.prefix + tokenised.ids:
            noted.append(remarks.CHANGED_IN_2 + "a prompt that opens a thought is tokenised as it is served")
        return DraftExample(ids, runs)

    def _merged(self, pending: _PendingChat, tokenised: Tokenised) -> Iterator[int]:
        """The starts of the answers that change the last token of their prompt."""
        ids = tokenised.ids
        for start in (start - pending.prefix_length for start, _ in pending.spans):
            served = self._last_token(pending.text[max(0, start - 32) : start])
            if (index := tokenised.char_to_token(start - 1)) is not None and [ids[index]] != served:
                yield start

    def _fits(self, example: DraftExample) -> bool:
        """Whether all trained tokens fit. What follows the last end-of-turn token may be cut."""
        return bool(example.runs) and example.runs[-1][1] <= self._max_length

    def _cut(self, example: DraftExample) -> DraftExample:
        limit = self._max_length
        return DraftExample(
            example.ids[:limit], [(start, min(stop, limit)) for start, stop in example.runs if start < limit]
        )

    def _clipped(self, turns: list[Turn]) -> list[Turn]:
        """Without the part of a huge turn that could never fit."""
        return [turn._replace(content=turn.content[: self._most_characters]) for turn in turns]

    def _split(self, chat: Chat, tokens: int, noted: list[str]) -> list[DraftExample]:
        """Each answer is trained once, with the system prompt and as many turns before it as fit."""
        exchanges = Exchanges(chat.turns)
        examples, start = [], 0
        while start < len(exchanges):
            stop, example = self._longest_window(exchanges, start, chat.tools, tokens, noted)
            window = exchanges.window(start, stop)
            if remarks.BY_ANSWER in noted and stop > start + 1:
                for turns in (
                    [*untrained(window[:i]), turn] for i, turn in enumerate(window) if turn.trained
                ):
                    examples += self._shorten(
                        turns, chat.tools, self._encode(turns, chat.tools, noted), noted
                    )
            else:
                examples += self._shorten(window, chat.tools, example, noted)
            noted += [remarks.SPLIT] * (start == 0 and stop < len(exchanges))
            start = stop
        return examples

    def _longest_window(
        self, exchanges: Exchanges, start: int, tools: Tools, total_tokens: int, noted: list[str]
    ) -> tuple[int, DraftExample]:
        stop = exchanges.window_end(start, self._max_length / total_tokens)
        example = self._encode(exchanges.window(start, stop), tools, noted)
        if self._fits(example):
            while stop < len(exchanges) and self._fits(
                more := self._encode(exchanges.window(start, stop + 1), tools, noted)
            ):
                stop, example = stop + 1, more
        while stop > start + 1 and not self._fits(example):
            stop -= 1
            example = self._encode(exchanges.window(start, stop), tools, noted)
        return stop, example

    def _shorten(
        self, turns: list[Turn], tools: Tools, example: DraftExample, noted: list[str]
    ) -> list[DraftExample]:
        """Shorten the context of one answer that doesn't fit with it, and then cut the answer."""
        changes = []
        for shorter, listed, change in shortenings(turns, tools):
            if self._fits(example):
                break
            example = self._encode(shorter, listed, noted)
            changes.append(change)
        if not self._cut(example).runs:
            noted.append(remarks.DROPPED)
            return []
        noted += dict.fromkeys(changes if self._fits(example) else [*changes, remarks.CUT])
        return [self._cut(example)]

    def _fit_pair(self, pair: Preference, sides: list[DraftExample], noted: list[str]) -> list[DraftExample]:
        """Both sides keep the same prompt, or their likelihoods wouldn't compare."""
        changes = []
        answers = pair.chosen + pair.rejected
        for shorter, tools, change in shortenings(pair.prompt + answers, pair.tools, len(answers)):
            if all(map(self._fits, sides)):
                break
            prompt = shorter[: -len(answers)]
            sides = [self._encode(prompt + side, tools, noted) for side in (pair.chosen, pair.rejected)]
            changes.append(change)
        chosen, rejected = map(self._cut, sides)
        if not chosen.runs or not rejected.runs or chosen.ids == rejected.ids:
            noted.append(remarks.DROPPED)
            return []
        noted += dict.fromkeys(changes if all(map(self._fits, sides)) else [*changes, remarks.CUT])
        shift = len(chosen.ids)
        runs = chosen.runs + [(start + shift, stop + shift) for start, stop in rejected.runs]
        return [DraftExample(chosen.ids + rejected.ids, runs, chosen_length=shift)]
