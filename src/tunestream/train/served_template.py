"""A chat template that puts in a study's `system` and `prompt` itself, since a server knows neither."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_BEGIN, _END = "{#- The prompts of the tunestream study. #}\n", "\n{#- The model's own template. #}\n"
# A loop over a message's content would make vLLM send every content as a list of parts.
_FILL = """\
{%- set tuned = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set text = message['content'] if message['content'] is string else none %}
    {%- if text is none and message['content'] %}
        {%- set text = message['content'][-1]['text'] | default(none) %}
    {%- endif %}
    {%- if message['role'] == 'user' and text is not none %}
        {%- if not (text.startswith(tuned_prompt[0]) and text.endswith(tuned_prompt[-1])
            and tuned_prompt[1] in text) %}
            {%- set text = tuned_prompt | join(text) %}
        {%- endif %}
        {%- if loop.first and tuned_system and not tuned_takes_system %}
            {%- set text = tuned_system + '\\n\\n' + text %}
        {%- endif %}
        {%- set is_text = message['content'] is string %}
        {%- set parts = text if is_text else message['content'][:-1] + [{'type': 'text', 'text': text}] %}
        {%- set tuned.messages = tuned.messages + [{'role': 'user', 'content': parts}] %}
    {%- else %}
        {%- set tuned.messages = tuned.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- if tuned_system and tuned_takes_system and messages[0]['role'] not in ['system', 'developer'] %}
    {%- set is_text = messages[0]['content'] is string %}
    {%- set parts = tuned_system if is_text else [{'type': 'text', 'text': tuned_system}] %}
    {%- set tuned.messages = [{'role': 'system', 'content': parts}] + tuned.messages %}
{%- endif %}
{%- set messages = tuned.messages %}"""


@dataclass(frozen=True)
class Prompts:
    system: str = ""
    pieces: Sequence[str] = ("", "")
    """The words of the prompt template, between which a message stands."""

    def filled(self, message: str) -> str:
        """A message that has the template's words already stays as it is."""
        first, second, last = self.pieces[0], self.pieces[1], self.pieces[-1]
        has_them = message.startswith(first) and message.endswith(last) and second in message
        return message if has_them else message.join(self.pieces)


def carry_prompts(folder: Path, prompts: Prompts) -> None:
    """Into each chat template of a saved model."""
    for file in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
        if prompts.system or any(prompts.pieces):
            own = without_prompts(file.read_text(encoding="utf-8"))
            values = {"system": prompts.system, "prompt": prompts.pieces, "takes_system": _takes_system(own)}
            # Jinja reads JSON's strings as JSON does, and each stays on its line.
            lines = [
                f"{{%- set tuned_{k} = {json.dumps(v, ensure_ascii=False)} %}}" for k, v in values.items()
            ]
            file.write_text(_BEGIN + "\n".join([*lines, _FILL]) + _END + own, encoding="utf-8")


def without_prompts(template: Any) -> Any:
    """The model's own template, or its several by name. A study puts in its prompts as it reads a row."""
    if isinstance(template, dict):
        return {name: without_prompts(each) for name, each in template.items()}
    return template and re.sub(f"(?s)^{re.escape(_BEGIN)}.*?{re.escape(_END)}", "", template)


def _takes_system(template: str) -> bool:
    """Where it doesn't, training has put the system prompt into the user's turn."""
    from transformers.utils.chat_template_utils import render_jinja_template

    turns = {"system": "Rules", "user": "Question", "assistant": "Answer"}
    for shaped in (str, lambda text: [{"type": "text", "text": text}]):
        chat: Any = [{"role": role, "content": shaped(text)} for role, text in turns.items()]
        with suppress(Exception):  # A template is a program, and can raise anything.
            if (
                "Rules"
                in render_jinja_template([chat], chat_template=template, bos_token="", eos_token="")[0][0]
            ):
                return True
    return False
