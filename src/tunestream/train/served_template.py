"""A chat template that does to a request what a study did to its rows, since a server knows nothing of it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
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
        {%- set is_text = message['content'] is string %}
        {%- set parts = text if is_text else message['content'][:-1] + [{'type': 'text', 'text': text}] %}
        {%- set tuned.messages = tuned.messages + [{'role': 'user', 'content': parts}] %}
    {%- else %}
        {%- set tuned.messages = tuned.messages + [message] %}
    {%- endif %}
{%- endfor %}
{%- if tuned_system and messages[0]['role'] not in ['system', 'developer'] %}
    {%- set is_text = messages[0]['content'] is string %}
    {%- set parts = tuned_system if is_text else [{'type': 'text', 'text': tuned_system}] %}
    {%- set tuned.messages = [{'role': 'system', 'content': parts}] + tuned.messages %}
{%- endif %}
{%- set messages = tuned.messages %}"""
# As text/tokenising/rewrites.py does, for what the model's own template would drop.
_REWRITE = """\
{%- set tuned = namespace(messages=[], text='', changed=false) %}
{%- set is_text = messages[0]['content'] is string %}
{%- if tools is defined and tools and not tuned_takes['tools'] %}
    {%- set listed %}<tools>{% for tool in tools %}{{ '\\n' + tool['function'] | default(tool) | tojson }}
        {%- endfor %}{{ '\\n' }}</tools>{% endset %}
    {%- set at = 1 if messages[0]['role'] == 'system' else 0 %}
    {%- set messages = messages[:at] + [{'role': 'tools', 'content': listed}] + messages[at:] %}
    {%- set tools = none %}
{%- endif %}
{%- for message in messages %}
    {%- set role, text = message['role'], message['content'] or '' %}
    {%- set text = text if text is string else text | map(attribute='text') | join %}
    {%- set calls = not tuned_takes['calls'] and message['tool_calls'] %}
    {%- if calls %}
        {%- set written %}{% for call in calls %}
            {%- set call = call['function'] | default(call) %}
            {{- ('' if loop.first else '\\n') + '<tool_call>\\n{"name": ' + call['name'] | tojson }}
            {{- ', "arguments": ' }}
            {{- call['arguments'] if call['arguments'] is string else call['arguments'] | tojson }}
            {{- '}\\n</tool_call>' }}
        {%- endfor %}{% endset %}
        {%- set text = text + '\\n\\n' + written if text | trim else written %}
    {%- elif role == 'tool' and not (tuned_takes['calls'] or tuned_takes['results']) %}
        {%- set role, text = 'user', '<tool_response>\\n' + text + '\\n</tool_response>' %}
    {%- elif role in ['system', 'tools'] %}
        {%- set role = 'system' if tuned_takes['system'] else 'user' %}
    {%- endif %}
    {%- set changed = calls or role != message['role'] %}
    {%- if (changed or tuned.changed) and role != 'assistant' and not loop.first
        and role == tuned.messages[-1]['role'] %}
        {%- set text, changed = tuned.text + '\\n\\n' + text if tuned.text | trim else text, true %}
        {%- set tuned.messages = tuned.messages[:-1] %}
    {%- endif %}
    {%- set new = {'role': role, 'content': text if is_text else [{'type': 'text', 'text': text}]} %}
    {%- set tuned.messages = tuned.messages + [new if changed else message] %}
    {%- set tuned.text = text %}
    {%- set tuned.changed = changed %}
{%- endfor %}
{%- set messages = tuned.messages %}"""


@dataclass(frozen=True)
class Prompts:
    system: str = ""
    pieces: Sequence[str] = ("", "")
    """The words of the prompt template, between which a message stands."""
    rewrites: bool = False
    """Whether training wrote out tools or system turns that the model's own template drops."""

    def filled(self, message: str) -> str:
        """A message that has the template's words already stays as it is."""
        first, second, last = self.pieces[0], self.pieces[1], self.pieces[-1]
        has_them = message.startswith(first) and message.endswith(last) and second in message
        return message if has_them else message.join(self.pieces)


def carry_prompts(folder: Path, prompts: Prompts) -> None:
    """Into each chat template of a saved model."""
    for file in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
        if prompts != Prompts():
            own = without_prompts(file.read_text(encoding="utf-8"))
            values = {"system": prompts.system, "prompt": prompts.pieces, "takes": _takes(own)}
            # Jinja reads JSON's strings as JSON does, and each stays on its line.
            lines = [
                f"{{%- set tuned_{k} = {json.dumps(v, ensure_ascii=False)} %}}" for k, v in values.items()
            ]
            file.write_text(_BEGIN + "\n".join([*lines, _FILL, _REWRITE]) + _END + own, encoding="utf-8")


def without_prompts(template: Any) -> Any:
    """The model's own template, or its several by name. A study puts in its prompts as it reads a row."""
    if isinstance(template, dict):
        return {name: without_prompts(each) for name, each in template.items()}
    return template and re.sub(f"(?s)^{re.escape(_BEGIN)}.*?{re.escape(_END)}", "", template)


def _takes(template: str) -> dict[str, bool]:
    """Which parts of a chat it shows. Training has written the others into the turns."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from tunestream.text.tokenising.rendering import Renderer

    empty = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    return Renderer(empty, datetime.now()).takes()
