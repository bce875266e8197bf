"""Turns to text, through the tokenizer's own `apply_chat_template`."""

import copy
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any, NamedTuple

from tunestream.text.shapes.items import Call, Tools, Turn, Unusable

_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# What a template does is learned from small chats of these turns.
ASKED, ANSWERED, RESULT = Turn("user", "Question"), Turn("assistant", "Answer", True), Turn("tool", "Result")
CALLED = Turn("assistant", "", True, (Call("Lookup", '{"key": "Sought"}', "call00001"),))
FURTHER = (Turn("user", "Further"), Turn("assistant", "Reply"))
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "Lookup", "description": "Finds.", "parameters": _PARAMETERS}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters of each trained turn, its end-of-turn token included."""
    thinks: bool = False
    """Whether the template thinks. Its prompts may end in tags and line breaks that merge with an answer."""


class Renderer:
    def __init__(self, tokenizer: Any, today: datetime) -> None:
        self._tokenizer = tokenizer
        self._dated = cache(partial(_DATE.sub, lambda call: f"{call[1]}{today.strftime(call[2])}{call[1]}"))
        # Text keeps a call's arguments as typed. Some templates need it, and others would garble it.
        self._in_parts = self._as_text = False
        from_object, self._as_text = self.attempt([ASKED, CALLED]), True
        from_text = self.attempt([ASKED, CALLED])
        self._as_text = from_text == from_object or (
            CALLED.calls[0].arguments in from_text and not from_object
        )
        # The templates of some models that also take images accept no plain string.
        self._in_parts = "Question" not in self.attempt([ASKED])
        self._in_parts &= "Question" in self.attempt([ASKED])

    def __call__(self, turns: Sequence[Turn], tools: Tools = (), *, prompting: bool = False) -> str:
        messages, listed = list(map(self._message, turns)), list(tools) or None
        try:
            template = self._dated(self._tokenizer.get_chat_template(tools=listed))
            text: str = self._tokenizer.apply_chat_template(
                messages, listed, chat_template=template, tokenize=False, add_generation_prompt=prompting
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise Unusable(f"the chat template refuses it: {str(error)[:200]}") from None
        return text

    def attempt(self, turns: Sequence[Turn], tools: Tools = (), *, prompting: bool = False) -> str:
        """Empty where the template refuses."""
        with suppress(Unusable):
            return self(turns, tools, prompting=prompting)
        return ""

    def takes(self) -> dict[str, bool]:
        """Which parts of a chat the template shows."""
        # Some templates take every role that they don't know for the assistant's.
        result = self.attempt([ASKED, ANSWERED, RESULT, ANSWERED])
        misread = self.attempt([ASKED, ANSWERED, RESULT._replace(role="assistant"), ANSWERED])
        return {
            "system": "Rules" in self.attempt([Turn("system", "Rules"), ASKED, ANSWERED]),
            "tools": "Lookup"
            in self.attempt([ASKED, ANSWERED], [{"type": "function", "function": _FUNCTION}]),
            "calls": "Sought" in self.attempt([ASKED, CALLED]),
            "results": "Result" in result and result != misread,
        }

    def _message(self, turn: Turn) -> dict[str, Any]:
        content = [{"type": "text", "text": turn.content}] if self._in_parts else turn.content
        message = {"role": turn.role, "content": content, **(turn.details or {})}
        return {**message, "tool_calls": list(map(self._call, turn.calls))} if turn.calls else message

    def _call(self, call: Call) -> dict[str, Any]:
        function = {"name": call.name, "arguments": call.arguments}
        if not self._as_text:
            with suppress(ValueError):
                function["arguments"] = json.loads(call.arguments)
        return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def with_plain_template(tokenizer: Any, starts_with_bos: bool) -> Any:
    """For a model with no template. The copy shares the vocabulary, which can take seconds to copy."""
    clone = copy.copy(tokenizer)
    vars(clone).update({name: dict(value) for name, value in vars(clone).items() if type(value) is dict})
    clone.chat_template = ("{{ bos_token }}" if starts_with_bos else "") + _PLAIN
    return clone
