"""A shortcut past Jinja for plain chats, which would otherwise take as long to render as to tokenise.

Most templates put fixed text around each turn's content. That text, the frame, is learned once for each
sequence of roles. The shortcut is used only where probes show that it gives the template's own output, and
never for content that holds a string which the template looks for.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from jinja2 import Environment, TemplateSyntaxError, nodes

from tunestream.text import remarks
from tunestream.text.shapes.items import Tools, Turn, Unusable
from tunestream.text.tokenising.escaping import any_of
from tunestream.text.tokenising.rendering import Rendered

_SLOT = re.compile("\ufdd2([0-9]+)\ufdd3")
_TEST_CONTENT = "Aa \"b\" 'c' \\ & <i> {d} {{e}} %s é 語\n\nf\r\ng\th  1.10 " * 400 + "z"
_PROBED_ROLES = (("user", "assistant"), ("system", "user", "assistant", "user", "assistant"))
_NO_SEARCH = {"raise_exception", "get", "strftime_now", "join", "default", "map", "selectattr", "rejectattr"}


class _Slot(NamedTuple):
    turn: int
    lead: int
    trail: int
    """How far an answer's span reaches before and after its content."""
    literal: str
    """The fixed text after it."""


class _Frame(NamedTuple):
    prefix: str
    slots: list[_Slot]
    thinks: bool
    noted: list[str]


class Frames:
    def __init__(
        self, find: Callable[[Sequence[Turn], Tools, list[str]], Rendered], template: str, tags: set[str]
    ) -> None:
        self._find = find
        self._frame = lru_cache(maxsize=512)(self._learn)
        sought, self._compared = _strings_looked_for(template)
        self._sought = any_of(sought | tags)
        self._strips = False
        self._usable = self._agrees(_TEST_CONTENT)
        self._takes_padding = self._agrees_on_padding()
        if not self._takes_padding:
            self._strips = True
            self._takes_padding = self._strips = self._agrees_on_padding()

    def render(self, turns: Sequence[Turn], noted: list[str]) -> Rendered | None:
        """None where the template itself must decide."""
        if not self._usable:
            return None
        for _, content, _, calls, details, _ in turns:
            if calls or details or not content or self._sought.search(content):
                return None
            if len(content) < 64 and (content in self._compared or content.isspace()):
                return None
            if not self._takes_padding and (content[0].isspace() or content[-1].isspace()):
                return None
        return self._fill(turns, noted)

    def _fill(self, turns: Sequence[Turn], noted: list[str]) -> Rendered | None:
        frame = self._frame(*[turn[0] for turn in turns])
        if frame is None:
            return None
        text, spans, prefix_end = frame.prefix, [], 0
        for index, lead, trail, literal in frame.slots:
            role, content, trained, _, _, _ = turns[index]
            start = len(text)
            text += content.strip() if self._strips else content
            if trained:
                spans.append((start - lead, len(text) + trail))
            elif not prefix_end and not spans and role == "user":
                prefix_end = start
            text += literal
        noted += frame.noted
        return Rendered(text, spans, prefix_end, frame.thinks)

    def _learn(self, *roles: str) -> _Frame | None:
        turns = [Turn(role, f"\ufdd2{index}\ufdd3", role == "assistant") for index, role in enumerate(roles)]
        noted: list[str] = []
        try:
            text, spans, _, thinks = self._find(turns, (), noted)
        except Unusable:
            return None
        matches = list(_SLOT.finditer(text))
        if remarks.BY_ANSWER in noted or sorted(int(match[1]) for match in matches) != list(
            range(len(turns))
        ):
            return None
        span_of = dict(zip((i for i, turn in enumerate(turns) if turn.trained), spans, strict=True))
        prefix, *literals = _SLOT.split(text)[::2]
        slots = []
        for match, literal in zip(matches, literals, strict=True):
            start, stop = span_of.get(int(match[1]), match.span())
            slots.append(_Slot(int(match[1]), match.start() - start, stop - match.end(), literal))
        return _Frame(prefix, slots, thinks, noted)

    def _agrees_on_padding(self) -> bool:
        return all(map(self._agrees, ("\n\n a \n", " \ta\n\n ")))

    def _agrees(self, content: str) -> bool:
        for roles in _PROBED_ROLES:
            turns = [Turn(role, content, role == "assistant") for role in roles]
            try:
                if (filled := self._fill(turns, [])) and filled[:2] != self._find(turns, (), [])[:2]:
                    return False
            except Unusable:
                return False
        return True


def _strings_looked_for(template: str) -> tuple[set[str], set[str]]:
    """The strings that a template may seek inside some content, and those it may compare content with."""
    source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except TemplateSyntaxError:
        return set(_TEST_CONTENT), set()
    sought = {text for node in _searches(tree) for text in _strings(node)}
    compared = {text for node in tree.find_all(nodes.Compare) for text in _strings(node)}
    # A string may reach a search by way of a variable.
    for assignment in tree.find_all(nodes.Assign):
        if isinstance(assignment.node, nodes.Const | nodes.List | nodes.Tuple):
            sought.update(text for text in _strings(assignment.node) if not text.isalpha())
    return {text for text in sought if text.strip()}, compared


def _searches(tree: nodes.Template) -> Iterator[nodes.Node]:
    for comparison in tree.find_all(nodes.Compare):
        if comparison.ops[0].op in ("in", "notin") and not _is_message(comparison.ops[0].expr):
            yield comparison.expr
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr not in _NO_SEARCH:
            yield from call.args[:1]
    for applied in tree.find_all(nodes.Filter):
        if applied.name not in _NO_SEARCH:
            yield from applied.args[:1]


def _is_message(node: nodes.Node) -> bool:
    """As in `'tool_calls' in message`, or `role in ['user', 'system']`."""
    return isinstance(node, nodes.List | nodes.Tuple) or getattr(node, "name", "") in ("message", "msg")


def _strings(node: nodes.Node) -> list[str]:
    constants = [node] if isinstance(node, nodes.Const) else node.find_all(nodes.Const)
    return [constant.value for constant in constants if isinstance(constant.value, str)]
