"""Finds the assistant's turns in a rendered chat, under any template.

Generation tags are missing from most templates, and comparing ever longer prefixes fails where a template
rewrites earlier turns. So the chat is rendered a second time with an anchor at the end of every turn. An
answer starts where the generation prompt after the turn before it ends, and it stops after the first
end-of-turn token that follows its own anchor.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tunestream.text.shapes.cells import common_length
from tunestream.text.shapes.items import Tools, Turn, Unusable
from tunestream.text.tokenising.endings import Endings
from tunestream.text.tokenising.rendering import ANSWERED, ASKED, CALLED, FURTHER, RESULT, Rendered, Renderer

# Noncharacters: Unicode keeps them for a program's own use.
_ANCHOR = re.compile("\ufdd0([0-9]+)\ufdd1")
_PLACES = 1 << 20
# An anchor goes before closing tags, since templates test for those with `endswith`.
_CLOSING_TAG = re.compile(r"</[\w:-]{1,40}>\Z")


class _Anchored(NamedTuple):
    turn: Turn
    before: str
    after: str
    """The turn's content on either side of its anchor."""


class AnswerFinder:
    def __init__(self, render: Renderer, special_tokens: set[str], eos: str | None) -> None:
        self._render = render
        self.endings = Endings(render, special_tokens, eos or "")
        self._has_generation_prompt = render([ASKED], prompting=True) != render.attempt([ASKED])
        self._usual_headers = {
            chat[-1].role: self._learn_header(chat) for chat in ([ASKED], [ASKED, CALLED, RESULT])
        }

    def _learn_header(self, turns: list[Turn]) -> tuple[str, str]:
        """The text from the last turn's content to the answer, and the part kept once more turns follow."""
        prompt = self._render.attempt(turns, prompting=True)
        history = self._render.attempt([*turns, ANSWERED, *FURTHER])
        header = prompt.partition(turns[-1].content)[2]
        return header, self.endings.shared_start(header, history.partition(turns[-1].content)[2])

    def find(self, turns: Sequence[Turn], tools: Tools) -> Rendered:
        text = self._render(turns, tools)
        anchored = [_anchor(turn, index) for index, turn in enumerate(turns)]
        bare, places = _remove_anchors(self._render([each.turn for each in anchored], tools))
        if bare != text:
            raise Unusable("the chat template rewrites it so that its answers can't be found")
        for index, turn in enumerate(turns):
            if len(places.get(index, ())) < len(turn.calls) + bool(turn.content.strip()):
                raise Unusable(f"the chat template drops a turn of the {turn.role}, or a part of it")
        text += self.endings.missing_after(turns[-1])
        spans: list[tuple[int, int]] = []
        for index, turn in enumerate(turns):
            if turn.trained:
                start = self._start(text, anchored, places, index, tools)
                stop = self._stop(text, anchored, places, index)
                spans.append((max(start, spans[-1][1]) if spans else start, stop))
        return Rendered(text, spans)

    def _start(
        self, text: str, anchored: list[_Anchored], places: dict[int, list[int]], index: int, tools: Tools
    ) -> int:
        turn, own = anchored[index].turn, places[index][0]
        words = anchored[index].before
        words = words if text.endswith(words, 0, own) else words.lstrip()
        content = own - len(words) if words and text.endswith(words, 0, own) else None
        previous = max((at for at in places.get(index - 1, ()) if at <= own), default=None)
        if previous is None:
            if content is None:
                raise Unusable("no prompt comes before its first answer")
            return content
        header = self._header(anchored, index, tools, text, previous)
        shared = self.endings.shared_start(header, text[previous : previous + len(header)])
        start = min(previous + len(shared), own)
        if content is None:
            return start
        if self.endings.markup_in(text[content:start]):
            return start  # The content begins with a tag that the prompt has written.
        # What lies between the generation prompt and the content, the model must write itself.
        is_prompted = bool(header) and shared == header and self._has_generation_prompt
        reasons = "reasoning_content" in (turn.details or {})
        return min(start, content) if is_prompted or reasons or text[start:content].isspace() else content

    def _header(self, anchored: list[_Anchored], index: int, tools: Tools, text: str, start: int) -> str:
        """What a prompt for turn `index` has after the anchor at `start`."""
        previous = anchored[index - 1]
        usual, kept = self._usual_headers.get(previous.turn.role, ("", ""))
        if kept and text.startswith(previous.after + kept, start):
            return previous.after + usual
        prompt = self._render.attempt([each.turn for each in anchored[:index]], tools, prompting=True)
        return _ANCHOR.split(prompt)[-1]

    def _stop(self, text: str, anchored: list[_Anchored], places: dict[int, list[int]], index: int) -> int:
        turn, _, after = anchored[index]
        following = places.get(index + 1, [len(text)])[-1]
        own = max((at for at in places[index] if at <= following), default=places[index][-1])
        if not turn.calls:
            own += common_length(after, text[own : own + len(after)])
        if (end := self.endings.find(turn, text, own, following)) is not None:
            return end
        if turn.calls:
            raise Unusable("the chat template marks no end of a tool call")
        return own


def _anchor(turn: Turn, index: int) -> _Anchored:
    """An anchor's number tells its turn, and its place in the turn."""
    before = turn.content.rstrip()
    if (tag := _CLOSING_TAG.search(before[-50:])) and len(tag[0]) < len(before):
        before = before[: -len(tag[0])].rstrip()
    after = turn.content[len(before) :]
    first = index * _PLACES
    content = f"{before}\ufdd0{first}\ufdd1{after}" if before or not turn.calls else turn.content
    calls = tuple(
        call._replace(name=f"{call.name}\ufdd0{first + number}\ufdd1")
        for number, call in enumerate(turn.calls, 1)
    )
    return _Anchored(turn._replace(content=content, calls=calls), before, after)


def _remove_anchors(marked: str) -> tuple[str, dict[int, list[int]]]:
    """The text without anchors, and for each turn where its anchors first stood, in order."""
    parts = _ANCHOR.split(marked)
    firsts: dict[int, int] = {}
    position = 0
    for literal, number in zip(parts[::2], parts[1::2], strict=False):
        position += len(literal)
        firsts.setdefault(int(number), position)
    places: dict[int, list[int]] = {}
    for key, at in firsts.items():
        places.setdefault(key // _PLACES, []).append(at)
    return "".join(parts[::2]), places
