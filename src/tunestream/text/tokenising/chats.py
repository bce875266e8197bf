"""Chats and preference pairs to tokens, within `max_length`."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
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
            if is_whole and self._fits(example := self._example(pending, tokenised[0])):
                return [example if len(example.ids) <= self._max_length else self._cut(example)]
            tokens = len(pending.prefix) + len(tokenised[0]) * len(pending.text) // len(sample)
            return self._split(Chat(self._clipped(chat.turns), chat.tools), max(1, tokens), noted)

        return [sample], finish

    def draft_preference(self, pair: Preference, noted: list[str]) -> Draft:
        chats = [self._as_text(Chat(pair.prompt + side, pair.tools), noted) for side in pair[1:3]]
        chosen, rejected = (self._clipped(chat.turns) for chat in chats)
        asked, tools = len(chosen) - len(pair.chosen), chats[0].tools
        prompt, sides = chosen[:asked], [chosen[asked:], rejected[asked:]]
        pending = [self._render(prompt + side, tools, noted) for side in sides]
        if remarks.BY_ANSWER in noted:
            raise Unusable(
                "a side has several answers, and the chat template shows only the last as it is served. "
                "End each side with its first answer"
            )

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            return self._shortened(prompt, sides, tools, list(map(self._example, pending, tokenised)), noted)

        return [each.text for each in pending], finish

    def _as_text(self, chat: Chat, noted: list[str]) -> Chat:
        turns = self._template.markup.unwrapped(chat.turns)
        search = self._escape.pattern.search
        for turn in turns:
            if chat.tools or turn.calls or turn.details or search(turn.content):
                return Chat(self._escape(turns, noted), self._escape(chat.tools, noted))
        return chat if turns is chat.turns else Chat(turns, chat.tools)

    def _render(self, turns: list[Turn], tools: Tools, noted: list[str]) -> _PendingChat:
        text, spans, prefix_end, thinks = self._template.render(turns, tools, noted)
        prefix_length, prefix = self._vocabulary.encode_prefix(text[:prefix_end])
        return _PendingChat(prefix, text[prefix_length:], spans, prefix_length, thinks)

    def _encode(self, turns: list[Turn], tools: Tools) -> DraftExample:
        pending = self._render(turns, tools, [])
        return self._example(pending, self._vocabulary.encode([pending.text])[0])

    def _example(self, pending: _PendingChat, tokenised: Tokenised) -> DraftExample:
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
        exchanges, tools = Exchanges(chat.turns), chat.tools
        examples, start = [], 0
        while start < len(exchanges):
            stop, example = self._longest_window(exchanges, start, tools, tokens)
            window = exchanges.window(start, stop)
            parts = [(window, example)]
            if remarks.BY_ANSWER in noted and stop > start + 1:
                singles = ([*untrained(window[:i]), turn] for i, turn in enumerate(window) if turn.trained)
                parts = [(turns, self._encode(turns, tools)) for turns in singles]
            for turns, example in parts:
                examples += self._shortened(turns[:-1], [turns[-1:]], tools, [example], noted)
            noted += [remarks.SPLIT] * (start == 0 and stop < len(exchanges))
            start = stop
        return examples

    def _longest_window(
        self, exchanges: Exchanges, start: int, tools: Tools, tokens: int
    ) -> tuple[int, DraftExample]:
        """Where it stops, and its example. `tokens` are the whole chat's."""
        encoded = cache(lambda stop: self._encode(exchanges.window(start, stop), tools))
        stop = exchanges.window_end(start, self._max_length / tokens)
        while self._fits(encoded(stop)) and stop < len(exchanges) and self._fits(encoded(stop + 1)):
            stop += 1
        while stop > start + 1 and not self._fits(encoded(stop)):
            stop -= 1
        return stop, encoded(stop)

    def _shortened(
        self,
        prompt: list[Turn],
        sides: list[list[Turn]],
        tools: Tools,
        examples: list[DraftExample],
        noted: list[str],
    ) -> list[DraftExample]:
        """One answer, or a pair's two, made to fit: the prompt is shortened, and then the answer is cut.

        A pair's sides keep the same prompt, or their likelihoods wouldn't compare.
        """
        changes, answers = [], [turn for side in sides for turn in side]
        for shorter, listed, change in shortenings(prompt, answers, tools):
            if all(map(self._fits, examples)):
                break
            examples = [self._encode(shorter + side, listed) for side in sides]
            changes.append(change)
        first, second = self._cut(examples[0]), self._cut(examples[1]) if examples[1:] else None
        if not first.runs or (second and (not second.runs or first.ids == second.ids)):
            noted.append(remarks.DROPPED)
            return []
        noted += dict.fromkeys(changes if all(map(self._fits, examples)) else [*changes, remarks.CUT])
        if second is None:
            return [first]
        shift = len(first.ids)
        runs = first.runs + [(start + shift, stop + shift) for start, stop in second.runs]
        return [DraftExample(first.ids + second.ids, runs, chosen_length=shift)]
