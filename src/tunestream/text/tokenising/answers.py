"""Finds the assistant's turns in a rendered chat, under any template.

Generation tags are missing from most templates, and comparing ever longer prefixes fails where a template
rewrites earlier turns. So the chat is rendered a second time with an anchor at the end of every turn. An
answer starts where the generation prompt after the turn before it ends, and it stops after the first
end-of-turn token that follows its own anchor. Headers and endings are learned from a few small chats.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tunestream.text.shapes.cells import common_length
from tunestream.text.shapes.items import Tools, Turn, Unusable
from tunestream.text.tokenising.escaping import any_of
from tunestream.text.tokenising.rendering import ANSWERED, ASKED, CALLED, FURTHER, RESULT, Rendered, Renderer

# Noncharacters: Unicode keeps them for a program's own use. The numbers tell the turn, and the place in it.
_ANCHOR = re.compile("\ufdd0([0-9]{1,9}_[0-9]+)\ufdd1")
# An anchor goes before closing tags, since templates test for those with `endswith`.
_CLOSING_TAG = re.compile(r"</[\w:-]{1,40}>\Z")
# A template's markup need not be in the vocabulary, as when the user brings a template of their own.
_MARKUP = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"


class _Anchored(NamedTuple):
    turn: Turn
    before: str
    after: str
    """The turn's content on either side of its anchor."""
    places: list[int]
    """Where its anchors first stand in the chat's text, in order."""


class AnswerFinder:
    def __init__(self, render: Renderer, special_tokens: set[str], eos: str) -> None:
        self._render, self.markup = render, re.compile(f"{any_of(special_tokens).pattern}|{_MARKUP}")
        plain = render([ASKED, ANSWERED])
        self._strips = render.attempt([ASKED, ANSWERED._replace(content=" \nAnswer")]) == plain
        self._has_generation_prompt = render([ASKED], prompting=True) != render.attempt([ASKED])
        self._headers = {
            chat[-1].role: self._learn_header(chat) for chat in ([ASKED], [ASKED, CALLED, RESULT])
        }
        last = plain.rpartition("Answer")[2]
        endings, self._is_unmarked = self._learn_endings(last, eos), not last.strip()
        self.ending, self._any_ending = next(iter(endings), eos), any_of([*endings, eos])
        self.calls_ending = self._learn_calls_ending()

    def find(self, turns: Sequence[Turn], tools: Tools) -> Rendered:
        text, anchored = self._render(turns, tools), [_anchor(turn, i) for i, turn in enumerate(turns)]
        if _remove_anchors(self._render([each.turn for each in anchored], tools), anchored) != text:
            raise Unusable("the chat template rewrites it so that its answers can't be found")
        for turn, each in zip(turns, anchored, strict=True):
            if len(each.places) < len(turn.calls) + bool(turn.content.strip()):
                raise Unusable(f"the chat template drops a turn of the {turn.role}, or a part of it")
        if self._is_unmarked:  # The model must still learn to stop.
            text += (self.calls_ending if turns[-1].calls else "") or self.ending
        spans: list[tuple[int, int]] = []
        for index in (index for index, turn in enumerate(turns) if turn.trained):
            start, stop = self._start(text, anchored, index, tools), self._stop(text, anchored, index)
            spans.append((max(start, spans[-1][1]) if spans else start, stop))
        return Rendered(text, spans)

    def shared_start(self, first: str, second: str) -> str:
        """Their common prefix, never ending inside a piece of markup."""
        length = common_length(first, second)
        inside = (m.start() for m in self.markup.finditer(first) if m.start() < length < m.end())
        return first[: next(inside, length)]

    def _start(self, text: str, anchored: list[_Anchored], index: int, tools: Tools) -> int:
        turn, words, _, (own, *_) = anchored[index]
        words = words.lstrip() if self._strips or not text.endswith(words, 0, own) else words
        content = own - len(words) if words and text.endswith(words, 0, own) else None
        before = anchored[index - 1]
        previous = max((at for at in before.places if index and at <= own), default=None)
        if previous is None:
            if content is None:
                raise Unusable("no prompt comes before its first answer")
            return content
        usual, kept = self._headers.get(before.turn.role, ("", ""))
        header = before.after + usual  # What a prompt for this answer has after the previous anchor.
        if not (kept and text.startswith(before.after + kept, previous)):
            prompt = self._render.attempt([each.turn for each in anchored[:index]], tools, prompting=True)
            header = _ANCHOR.split(prompt)[-1]
        shared = self.shared_start(header, text[previous : previous + len(header)])
        start = min(previous + len(shared), own)
        if content is None or self.markup.search(text[content:start]):
            return start  # The content may begin with a tag that the prompt has written.
        # What lies between the generation prompt and the content, the model must write itself.
        is_prompted = bool(header) and shared == header and self._has_generation_prompt
        reasons = "reasoning_content" in (turn.details or {})
        return min(start, content) if is_prompted or reasons or text[start:content].isspace() else content

    def _stop(self, text: str, anchored: list[_Anchored], index: int) -> int:
        turn, _, after, places = anchored[index]
        following = max(
            (at for each in anchored[index + 1 : index + 2] for at in each.places), default=len(text)
        )
        own = max((at for at in places if at <= following), default=places[-1])
        if not turn.calls:
            own += common_length(after, text[own : own + len(after)])
        elif self.calls_ending and (at := text.find(self.calls_ending, own, following)) >= 0:
            return at + len(self.calls_ending)
        if not (ending := self._any_ending.search(text, own, following)) and turn.calls:
            raise Unusable("the chat template marks no end of a tool call")
        return ending.end() if ending else own

    def _learn_header(self, turns: list[Turn]) -> tuple[str, str]:
        """The text from the last turn's content to the answer, and the part kept once more turns follow."""
        header = self._render.attempt(turns, prompting=True).partition(turns[-1].content)[2]
        history = self._render.attempt([*turns, ANSWERED, *FURTHER]).partition(turns[-1].content)[2]
        return header, self.shared_start(header, history)

    def _learn_endings(self, last: str, eos: str) -> list[str]:
        """`last` is what follows a chat's last answer."""
        longer = self._render.attempt([ASKED, ANSWERED, *FURTHER])
        middle = longer.rpartition("Answer")[2].partition("Further")[0] if longer else last
        shared = self.shared_start(last, middle)
        if eos and eos in shared:
            return [shared[: shared.index(eos) + len(eos)].strip()]
        if shared.strip() and not last[len(shared) :].strip():
            return [shared.strip()]
        # The last turn ends unlike the others, or a header follows even the last, or that is all there is.
        found = [match[0] for tail in (last, middle) if (match := self.markup.match(tail.lstrip()))]
        return found or ([shared.strip()] if shared.strip() else [])

    def _learn_calls_ending(self) -> str:
        """Empty where a call ends as an answer does."""
        tail = self._render.attempt([ASKED, CALLED]).partition("Lookup")[2]
        if not tail or self._any_ending.search(tail):
            return ""
        if self._is_unmarked:
            answered = self._render.attempt([ASKED, CALLED, RESULT]).partition("Lookup")[2]
            return match[0] if (match := self.markup.match(answered, len(tail))) else ""
        return "".join(self.markup.findall(tail)[-1:])


def _anchor(turn: Turn, index: int) -> _Anchored:
    before = turn.content.rstrip()
    if (tag := _CLOSING_TAG.search(before[-50:])) and len(tag[0]) < len(before):
        before = before[: -len(tag[0])].rstrip()
    after = turn.content[len(before) :]
    content = f"{before}\ufdd0{index}_0\ufdd1{after}" if before or not turn.calls else turn.content
    calls = [c._replace(name=f"{c.name}\ufdd0{index}_{n}\ufdd1") for n, c in enumerate(turn.calls, 1)]
    return _Anchored(turn._replace(content=content, calls=tuple(calls)), before, after, [])


def _remove_anchors(marked: str, anchored: list[_Anchored]) -> str:
    """It fills in each turn's `places`."""
    parts, position, seen = _ANCHOR.split(marked), 0, set()
    for literal, name in zip(parts[::2], parts[1::2], strict=False):
        position += len(literal)
        if name not in seen and (index := int(name.partition("_")[0])) < len(anchored):
            anchored[index].places.append(position)
            seen.add(name)
    return "".join(parts[::2])
