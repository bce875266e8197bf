"""Trains a thinking model on the prompt that it is served with.

Its template may open a thought in the generation prompt, and show finished answers without that opening or
without their reasoning. The last answer is then put after the generation prompt itself, with its reasoning
and the end of the thought. Earlier answers can't be, so each needs an example of its own.
"""

import re
from collections.abc import Sequence

from tunestream.text import remarks
from tunestream.text.shapes.items import Tools, Turn, Unusable
from tunestream.text.tokenising.answers import AnswerFinder
from tunestream.text.tokenising.rendering import ASKED, Rendered, Renderer

_THINKS = re.compile("think|thought|reasoning", re.IGNORECASE)
_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning|THINK)[>\]]"
_OPENS, _CLOSES = (re.compile(rf"([<\[]{slash}{_TAG})\s*\Z") for slash in ("", "/"))
_TAIL = 48
_CANNOT_THINK = (
    "its answer has reasoning, but the chat template's generation prompt turns thinking off. Set "
    "chat_template to a copy that thinks by default, or take the reasoning out with `transform`"
)


class Thinking:
    def __init__(self, render: Renderer, finder: AnswerFinder, template: str) -> None:
        self._render, self._finder, self._thinks = render, finder, bool(_THINKS.search(template))
        opened = _OPENS.search(render.attempt([ASKED], prompting=True))
        self.opening = opened[1] if opened else "<think>"
        self.closing = f"{self.opening[0]}/{self.opening[1:]}"
        self._empty = re.compile(rf"\s*(?:{re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*")
        self._has_tags = bool(opened) or self.closing in template
        reasoned = Turn("assistant", "Answer", details={"reasoning_content": "Because"})
        self._reasons = self._has_tags or "Because" in render.attempt([ASKED, reasoned])

    def find(self, turns: Sequence[Turn], tools: Tools, noted: list[str]) -> Rendered:
        rendered = self._finder.find(turns, tools)
        *earlier, last = (index for index, turn in enumerate(turns) if turn.trained)
        if self._thinks:
            served = self._served(turns[: last + 1], tools, rendered)
            if earlier and (served.text != rendered.text or self._hides(turns, earlier, tools, served.text)):
                noted.append(remarks.BY_ANSWER)
                return rendered
            rendered = served
        if any(self._thought(turns[index]) not in rendered.text for index in (*earlier, last)):
            noted.append(remarks.REASONING_DROPPED)
        return rendered

    def _hides(self, turns: Sequence[Turn], earlier: list[int], tools: Tools, text: str) -> bool:
        """Whether the whole chat lacks an earlier answer's prompt or reasoning."""
        if self._reasons and any(self._thought(turns[index]) not in text for index in earlier):
            return True
        return bool(self._unshown(self._render.attempt(turns[: earlier[0]], tools, prompting=True), text))

    def _unshown(self, prompt: str, text: str) -> str:
        """What the chat's text lacks of the end of a prompt, if that is about thinking."""
        rest, tail = prompt[len(self._finder.shared_start(prompt, text)) :], prompt[-_TAIL:]
        is_markup = len(rest) < _TAIL and self._finder.markup.search(rest)
        return rest if _OPENS.search(tail) or (is_markup and _THINKS.search(tail)) else ""

    def _served(self, turns: Sequence[Turn], tools: Tools, rendered: Rendered) -> Rendered:
        """The chat with its last answer after that answer's own generation prompt."""
        prompt, answer = self._render.attempt(turns[:-1], tools, prompting=True), turns[-1]
        opened, closed = _OPENS.search(prompt[-_TAIL:]), _CLOSES.search(prompt[-_TAIL:])
        unshown, thought = self._unshown(prompt, rendered.text), self._thought(answer)
        # A template that takes reasoning only as a field writes an empty thought before one in the content.
        is_doubled = opened and thought and self.opening in rendered.text[len(prompt) :].partition(thought)[0]
        is_lost = self._has_tags and thought not in rendered.text[rendered.spans[-1][0] :]
        if not (unshown or is_lost or is_doubled):
            return rendered._replace(thinks=True)
        if thought and (closed or (unshown and not opened)):
            raise Unusable(_CANNOT_THINK)
        if unshown and not (opened or closed) and len(set(self._finder.markup.findall(unshown))) < 2:
            raise Unusable(f"the chat template's prompt ends with {unshown!r}, and it shows no end to that")
        written, content = self._split(answer.content)
        details = {key: value for key, value in (answer.details or {}).items() if key != "reasoning_content"}
        bare = self._finder.find([*turns[:-1], answer._replace(content=content, details=details)], tools)
        (start, stop), lead = bare.spans[-1], ""
        if opened or thought:
            # The template may have written an empty thought, on either side of the answer's start.
            start = empty.end() if (empty := self._empty.match(bare.text, start)) else start
            own = None if thought else _CLOSES.search(bare.text[max(0, start - _TAIL) : start])
            gap = "" if opened and not prompt[-1].isspace() else "\n"
            lead = written.lstrip() if gap else written
            lead = lead or (own[0] if own else f"{thought}{gap}{self.closing}{gap * 2}")
            lead = lead if opened else f"{self.opening}\n{lead}"
        spans = [*bare.spans[:-1], (len(prompt), len(prompt + lead) + stop - start)]
        return Rendered(prompt + lead + bare.text[start:], spans, thinks=True)

    def _split(self, content: str) -> tuple[str, str]:
        """A thought that is written in the content, from after its opening, and the answer that follows."""
        thought, closing, answer = content.partition(self.closing)
        if not closing:
            return "", content
        written = content[: len(content) - len(answer.lstrip())]
        is_opened = thought.lstrip().startswith(self.opening)
        return written.partition(self.opening)[2] if is_opened else written, answer.lstrip()

    def _thought(self, turn: Turn) -> str:
        written = self._split(turn.content)[0].partition(self.closing)[0]
        return (written or (turn.details or {}).get("reasoning_content", "")).strip()
