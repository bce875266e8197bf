"""Chats and preference pairs to tokens, within `max_length`."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, takewhile

from tunestream.text import remarks
from tunestream.text.shapes.items import Chat, Preference, Tools, Turn, Unusable, untrained
from tunestream.text.tokenising.escaping import Escaper
from tunestream.text.tokenising.pieces import Draft, DraftExample
from tunestream.text.tokenising.rendering import Rendered
from tunestream.text.tokenising.template import ChatTemplate
from tunestream.text.tokenising.vocabulary import Tokenised, Vocabulary, most_characters


@dataclass
class ChatEncoder:
    """It encodes one row, and adds that row's remarks to `noted`."""

    template: ChatTemplate
    vocabulary: Vocabulary
    max_length: int
    escape: Escaper
    noted: list[str]

    def draft_chat(self, chat: Chat) -> Draft:
        turns, tools = self._as_text(chat.turns), self.escape(chat.tools, self.noted)
        rendered = self.template.render(turns, tools, self.noted)
        if len(rendered.text) > most_characters(self.max_length):
            return [], lambda _: self._split(turns, tools, is_huge=True)

        def finish(tokenised: Sequence[Tokenised]) -> list[DraftExample]:
            example = self._example(rendered, tokenised[0])
            is_whole = self._fits(example) and remarks.BY_ANSWER not in self.noted
            return [self._cut(example)] if is_whole else self._split(turns, tools, is_huge=False)

        return [rendered.text], finish

    def draft_preference(self, pair: Preference) -> Draft:
        chosen, rejected = (self._as_text(pair.prompt + side) for side in (pair.chosen, pair.rejected))
        asked, tools = len(chosen) - len(pair.chosen), self.escape(pair.tools, self.noted)
        prompt, sides = chosen[:asked], [chosen[asked:], rejected[asked:]]
        rendered = [self.template.render(prompt + side, tools, self.noted) for side in sides]
        if remarks.BY_ANSWER in self.noted:
            raise Unusable(
                "a side has several answers, and the chat template shows only the last as it is served. "
                "End each side with its first answer"
            )
        return [each.text for each in rendered], lambda tokenised: self._shortened(
            prompt, sides, tools, list(map(self._example, rendered, tokenised))
        )

    def _as_text(self, turns: list[Turn]) -> list[Turn]:
        """Without a saved template's markup, special tokens, or the part of a turn that could never fit."""
        most, search = most_characters(self.max_length), self.escape.pattern.search
        return [
            self.escape(turn._replace(content=turn.content[:most]), self.noted)
            if turn.calls or turn.details or len(turn.content) > most or search(turn.content)
            else turn
            for turn in self.template.markup.unwrapped(turns)
        ]

    def _encode(self, turns: list[Turn], tools: Tools) -> DraftExample:
        rendered = self.template.render(turns, tools, [])
        rendered.text.encode()  # Half a surrogate pair is then a fault of its row, not a TypeError.
        return self._example(rendered, *self.vocabulary.encode([rendered.text]))

    def _example(self, rendered: Rendered, tokenised: Tokenised) -> DraftExample:
        """A server tokenises the prompt alone, so "<think>\\n" must not merge with a line break after it."""
        text, spans, thinks = rendered
        bounds = [0, *(start for start, _ in spans if thinks and self._merges(tokenised, start)), len(text)]
        if len(bounds) == 2:
            return DraftExample(tokenised.ids, _runs(tokenised, spans, 0))
        example = DraftExample([], [])
        for start, stop in pairwise(bounds):
            [piece] = self.vocabulary.encode([text[start:stop]])
            inside = [(first - start, last - start) for first, last in spans if start <= first < stop]
            example.runs.extend(_runs(piece, inside, len(example.ids)))
            example.ids.extend(piece.ids)
        return example

    def _merges(self, tokenised: Tokenised, start: int) -> bool:
        """Whether the answer at `start` changes the last token of its prompt."""
        [served] = self.vocabulary.encode([tokenised.text[max(0, start - 32) : start]])
        index = tokenised.char_to_token(start - 1)
        return index is not None and [tokenised.ids[index]] != served.ids[-1:]

    def _fits(self, example: DraftExample) -> bool:
        """Whether all trained tokens fit. What follows the last end-of-turn token may be cut."""
        return bool(example.runs) and example.runs[-1][1] <= self.max_length

    def _cut(self, example: DraftExample) -> DraftExample:
        runs = [
            (start, min(stop, self.max_length)) for start, stop in example.runs if start < self.max_length
        ]
        return DraftExample(example.ids[: self.max_length], runs)

    def _split(self, turns: list[Turn], tools: Tools, *, is_huge: bool) -> list[DraftExample]:
        """Each answer is trained once, with the system prompt and as many turns before it as fit."""
        bounds = [len(_system(turns)), *(at for at, turn in enumerate(turns, 1) if turn.trained)]
        encoded = lru_cache(32)(lambda a, b: self._encode(_window(turns, bounds[a], bounds[b]), tools))
        examples, start, last = [], 0, len(bounds) - 1
        while start < last:
            # Double the window until it is too long, and then bisect. A huge chat is never tokenised whole.
            reach = 1 if is_huge else last
            while start + reach <= last and self._fits(encoded(start, start + reach)):
                reach *= 2
            stops = range(start + 2, min(start + reach, last + 1))
            stop = start + 1 + bisect_left(stops, True, key=lambda at: not self._fits(encoded(start, at)))
            parts = [(window := _window(turns, bounds[start], bounds[stop]), encoded(start, stop))]
            if remarks.BY_ANSWER in self.noted and stop > start + 1:
                singles = ([*untrained(window[:i]), turn] for i, turn in enumerate(window) if turn.trained)
                parts = [(single, self._encode(single, tools)) for single in singles]
            for part, example in parts:
                examples += self._shortened(part[:-1], [part[-1:]], tools, [example])
            self.noted += [remarks.SPLIT] * (stop < last)
            start = stop
        return examples

    def _shortened(
        self, prompt: list[Turn], sides: list[list[Turn]], tools: Tools, examples: list[DraftExample]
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
            self.noted.append(remarks.DROPPED)
            return []
        self.noted += dict.fromkeys(changes if all(map(self._fits, examples)) else [*changes, remarks.CUT])
        if second is None:
            return [first]
        shift = len(first.ids)
        runs = first.runs + [(start + shift, stop + shift) for start, stop in second.runs]
        return [DraftExample(first.ids + second.ids, runs, chosen_length=shift)]


def _runs(tokenised: Tokenised, spans: list[tuple[int, int]], offset: int) -> list[tuple[int, int]]:
    """The tokens with a character in the spans, where `offset` tokens come before the text."""
    text, runs, stop = tokenised.text, [], 1
    for first, last in spans:
        index, after = tokenised.token_at(first), tokenised.token_at(last)
        if text[first].isspace() and index < len(tokenised.ids):
            # A header's last token may include the spaces after it. That doesn't make it part of the answer.
            opens, closes = tokenised.token_to_chars(index)
            index += bool(text[opens:first].strip() and not text[first:closes].strip())
        start = max(stop, offset + index)
        stop = max(start, offset + after + (tokenised.char_to_token(last - 1) == after))
        runs += [(start, stop)] * (start < stop)
    return runs


def _system(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn.role == "system", turns))


def _window(turns: list[Turn], start: int, stop: int) -> list[Turn]:
    """A tool's result makes no sense without the call, nor that without the request."""
    system, context = _system(turns), []
    if turns[start].role != "user" and start > len(system):
        context = next(([turns[at]] for at in reversed(range(start)) if turns[at].role == "user"), [])
        context += [turns[start - 1]] * (turns[start].role == "tool")
    return [*system, *untrained(context), *turns[start:stop]]


def shortenings(
    prompt: list[Turn], answers: list[Turn], tools: Tools
) -> Iterator[tuple[list[Turn], Tools, str]]:
    """Ever shorter forms of the prompt and the tools, each with its remark."""
    pairs = enumerate(pairwise(turn.role for turn in prompt), 1)
    requests = [at for at, (before, role) in pairs if role == "user" and before not in ("user", "system")]
    kept = prompt
    while requests:
        # One at a time near the end, and in larger strides before, so that a long history stays cheap.
        requests = requests[len(requests) // 8 :]
        kept = _system(prompt) + prompt[requests.pop(0) :]
        yield kept, tools, remarks.CUT
    called = {call.name for turn in kept + answers for call in turn.calls}
    needed = [index for index, tool in enumerate(tools) if tool["function"]["name"] in called]
    spare = [index for index in range(len(tools)) if index not in needed]
    while spare:
        del spare[-max(1, len(spare) // 4) :]
        yield kept, [tools[index] for index in sorted(needed + spare)], remarks.TOOLS_LEFT_OUT
