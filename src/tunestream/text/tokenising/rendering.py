"""Turns to text, through the tokenizer's own `apply_chat_template`."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from tunestream.text.shapes.items import Call, Tools, Turn, Unusable

_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# What a template does is learned from small chats of these turns.
ASKED, ANSWERED, RESULT = Turn("user", "Question"), Turn("assistant", "Answer", True), Turn("tool", "Result")
CALLED = Turn("assistant", "", True, (Call("Lookup", '{"key": "Sought"}', "call00001"),))
FURTHER = (Turn("user", "Further"), Turn("assistant", "Reply"))
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL = {
    "type": "function",
    "function": {"name": "Lookup", "description": "Finds.", "parameters": _PARAMETERS},
}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters of each trained turn, its end-of-turn token included."""
    prefix_end: int
    """How many characters come before the user's words. Many chats share them."""
    thinks: bool = False
    """Whether the template thinks. Its prompts may end in tags and line breaks that merge with an answer."""


class Renderer:
    def __init__(self, tokenizer: Any, today: datetime) -> None:
        self._tokenizer = tokenizer
        self._dated = cache(partial(_DATE.sub, lambda call: f"{call[1]}{today.strftime(call[2])}{call[1]}"))

    def __call__(self, turns: Sequence[Turn], tools: Tools = (), *, prompting: bool = False) -> str:
        as_text = any(turn.calls for turn in turns) and self._takes_arguments_as_text
        messages = [_message(turn, as_text) for turn in turns]
        return self._apply(
            list(map(_in_parts, messages)) if self._needs_parts else messages, tools, prompting
        )

    def attempt(self, turns: Sequence[Turn], tools: Tools = (), *, prompting: bool = False) -> str:
        """Empty where the template refuses."""
        try:
            return self(turns, tools, prompting=prompting)
        except Unusable:
            return ""

    def _apply(self, messages: list[dict[str, Any]], tools: Tools, prompting: bool) -> str:
        try:
            listed = list(tools) or None
            template = self._dated(self._tokenizer.get_chat_template(tools=listed))
            text: str = self._tokenizer.apply_chat_template(
                messages, listed, chat_template=template, tokenize=False, add_generation_prompt=prompting
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise Unusable(f"the chat template refuses it: {str(error)[:200]}") from None
        return text

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Text keeps the arguments as typed. Some templates need it, and others would garble it."""
        from_text, from_object = (
            self._probe([_message(turn, t) for turn in (ASKED, CALLED)]) for t in (True, False)
        )
        return from_text == from_object or (CALLED.calls[0].arguments in from_text and not from_object)

    @cached_property
    def _needs_parts(self) -> bool:
        """The templates of some models that also take images accept no plain string."""
        message = _message(ASKED, False)
        return "Question" not in self._probe([message]) and "Question" in self._probe([_in_parts(message)])

    def _probe(self, messages: list[dict[str, Any]]) -> str:
        try:
            return self._apply(messages, (), False)
        except Unusable:
            return ""


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _message(turn: Turn, arguments_as_text: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content, **(turn.details or {})}
    if turn.calls:
        message["tool_calls"] = [_tool_call(call, arguments_as_text) for call in turn.calls]
    return message


def _tool_call(call: Call, arguments_as_text: bool) -> dict[str, Any]:
    try:
        arguments = call.arguments if arguments_as_text else json.loads(call.arguments)
    except ValueError:
        arguments = call.arguments
    identified = {"id": call.id} if call.id else {}
    return {**identified, "type": "function", "function": {"name": call.name, "arguments": arguments}}
