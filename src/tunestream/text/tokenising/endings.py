"""How a chat template ends the assistant's turn, learned from what it makes of a few small chats."""

import re

from tunestream.text.shapes.cells import common_length
from tunestream.text.shapes.items import Turn
from tunestream.text.tokenising.escaping import any_of
from tunestream.text.tokenising.rendering import ANSWERED, ASKED, CALLED, FURTHER, RESULT, Renderer

# A template's markup need not be in the vocabulary, as when the user brings a template of their own.
_MARKUP = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


class Endings:
    def __init__(self, render: Renderer, special_tokens: set[str], eos: str) -> None:
        self._render, self._eos = render, eos
        self._markup = re.compile(f"{any_of(special_tokens).pattern}|{_MARKUP}")
        last = render([ASKED, ANSWERED]).rpartition("Answer")[2]
        endings = self._answer_endings(last)
        self._is_unmarked = not last.strip()
        self.of_answers = next(iter(endings), eos)
        self._any_ending = any_of([*endings, eos])
        self.of_calls = self._calls_ending()

    def missing_after(self, last: Turn) -> str:
        """What must follow the chat for the model to learn to stop, where the template has nothing."""
        if not self._is_unmarked:
            return ""
        return (self.of_calls if last.calls else "") or self.of_answers

    def find(self, turn: Turn, text: str, start: int, stop: int) -> int | None:
        """The position after the turn's end-of-turn token."""
        if turn.calls and self.of_calls and (at := text.find(self.of_calls, start, stop)) >= 0:
            return at + len(self.of_calls)
        match = self._any_ending.search(text, start, stop)
        return match.end() if match else None

    def shared_start(self, first: str, second: str) -> str:
        """Their common prefix, never ending inside a piece of markup."""
        length = common_length(first, second)
        inside = (m.start() for m in self._markup.finditer(first) if m.start() < length < m.end())
        return first[: next(inside, length)]

    def markup_in(self, text: str) -> set[str]:
        return set(self._markup.findall(text))

    def _answer_endings(self, last: str) -> list[str]:
        longer = self._render.attempt([ASKED, ANSWERED, *FURTHER])
        middle = longer.rpartition("Answer")[2].partition("Further")[0] if longer else last
        shared = self.shared_start(last, middle)
        if self._eos and self._eos in shared:
            return [shared[: shared.index(self._eos) + len(self._eos)].strip()]
        if shared.strip() and not last[len(shared) :].strip():
            return [shared.strip()]
        # The last turn ends unlike the others, or a header follows even the last, or that is all there is.
        found = [match[0] for tail in (last, middle) if (match := self._markup.match(tail.lstrip()))]
        return found or ([shared.strip()] if shared.strip() else [])

    def _calls_ending(self) -> str:
        """Empty where a call ends as an answer does."""
        tail = self._render.attempt([ASKED, CALLED]).partition("Lookup")[2]
        if not tail or self._any_ending.search(tail):
            return ""
        if self._is_unmarked:
            answered = self._render.attempt([ASKED, CALLED, RESULT]).partition("Lookup")[2]
            match = self._markup.match(answered, len(tail))
            return match[0] if match else ""
        return "".join(self._markup.findall(tail)[-1:])
