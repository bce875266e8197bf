"""Finds the assistant's turns in a rendered chat, under any template.

Generation tags are missing from most templates, and comparing ever longer prefixes fails where a template
rewrites earlier turns. So the chat is rendered a second time with an anchor at the end of every turn. An
answer starts where the generation prompt after the turn before it ends, and it stops after the first
end-of-turn token that follows its own anchor.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tunestream.data.shapes.cells import common_length
from tunestream.data.shapes.items import Call, Tools, Turn, Unusable
from tunestream.data.tokenising.rendering import Rendered, Renderer
from tunestream.data.tokenising.vocabulary import any_of

# Noncharacters: Unicode keeps them for a program's own use.
_ANCHOR = re.compile("\ufdd0([0-9]+)\ufdd1")
_PLACES = 1 << 20
# An anchor goes before closing tags, since templates test for those with `endswith`.
_CLOSING_TAG = re.compile(r"</[\w:-]{1,40}>\Z")
_MARKUP = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


class _Anchored(NamedTuple):
    turn: Turn
    before: str
    after: str
    """The turn's content on either side of its anchor."""


class AnswerFinder:
    def __init__(self, render: Renderer, special_tokens: set[str], eos: str | None) -> None:
        self._render = render
        self._markup = re.compile(f"{any_of(special_tokens).pattern}|{_MARKUP}")
        asked = [Turn("user", "Question")]
        prompted = render(asked, prompting=True)
        self._has_generation_prompt = prompted != render.attempt(asked)
        self._usual_bridge = prompted.rpartition("Question")[2]
        self._learn_endings(eos)

    def _learn_endings(self, eos: str | None) -> None:
        exchange = [Turn("user", "Question"), Turn("assistant", "Answer")]
        last = self._render(exchange).rpartition("Answer")[2]
        longer = self._render.attempt([*exchange, Turn("user", "Further"), Turn("assistant", "Reply")])
        middle = longer.rpartition("Answer")[2].partition("Further")[0] if longer else last
        shared = self._shared_start(last, middle)
        if eos and eos in shared:
            shared = shared[: shared.index(eos) + len(eos)]
        if shared.strip():
            endings = [shared.strip()]
        else:  # The last turn ends unlike the others, or the next turn's header is all the end there is.
            endings = [found[0] for tail in (last, middle) if (found := self._markup.match(tail.lstrip()))]
        self.missing_ending = "" if last.strip() else next(iter(endings), eos or "")
        """What must follow the last answer for the model to learn to stop, where the template has nothing."""
        call = Turn("assistant", "", calls=(Call("Lookup", "{}", "call00001"),))
        after_call = self._render.attempt([exchange[0], call]).partition("Lookup")[2]
        self._ending = any_of([*endings, eos or ""])
        own = [] if self._ending.search(after_call) else self._markup.findall(after_call)[-1:]
        self._call_ending = any_of(own or [*endings, eos or ""])

    def _shared_start(self, first: str, second: str) -> str:
        """Their common prefix, never ending inside a piece of markup."""
        length = common_length(first, second)
        inside = (m.start() for m in self._markup.finditer(first) if m.start() < length < m.end())
        return first[: next(inside, length)]

    def find(self, turns: Sequence[Turn], tools: Tools = ()) -> Rendered:
        text = self._render(turns, tools)
        anchored = [_anchor(turn, index) for index, turn in enumerate(turns)]
        bare, places = _lift_anchors(self._render([each.turn for each in anchored], tools))
        if bare != text:
            raise Unusable("the chat template rewrites it so that its answers can't be found")
        for index, turn in enumerate(turns):
            if len(places.get(index, ())) < len(turn.calls) + bool(turn.content.strip()):
                raise Unusable(f"the chat template drops a turn of the {turn.role}, or a part of it")
        text += self.missing_ending
        spans: list[tuple[int, int]] = []
        for index, turn in enumerate(turns):
            if turn.trained:
                start = self._start(text, anchored, places, index, tools)
                stop = self._stop(text, anchored, places, index)
                spans.append((max(start, spans[-1][1]) if spans else start, stop))
        user = next((i for i, turn in enumerate(turns) if turn.role == "user" and i in places), None)
        opening = 0 if user is None else max(0, places[user][0] - len(anchored[user].before))
        return Rendered(text, spans, min(opening, spans[0][0]))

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
        bridge = anchored[index - 1].after + self._usual_bridge
        if anchored[index - 1].turn.role != "user" or not text.startswith(bridge, previous):
            prompt = self._render.attempt([each.turn for each in anchored[:index]], tools, prompting=True)
            bridge = _ANCHOR.split(prompt)[-1]
        shared = self._shared_start(bridge, text[previous : previous + len(bridge)])
        start = min(previous + len(shared), own)
        if content is None:
            return start
        # What lies between the generation prompt and the content, the model must write itself.
        is_prompted = bool(bridge) and shared == bridge and self._has_generation_prompt
        reasons = "reasoning_content" in (turn.details or {})
        return min(start, content) if is_prompted or reasons or text[start:content].isspace() else content

    def _stop(self, text: str, anchored: list[_Anchored], places: dict[int, list[int]], index: int) -> int:
        turn, _, after = anchored[index]
        following = places.get(index + 1, [len(text)])[-1]
        own = max((at for at in places[index] if at <= following), default=places[index][-1])
        if not turn.calls:
            own += common_length(after, text[own : own + len(after)])
        ending = self._call_ending.search(text, own, following) if turn.calls else None
        if ending := ending or self._ending.search(text, own, following):
            return ending.end()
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


def _lift_anchors(marked: str) -> tuple[str, dict[int, list[int]]]:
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
