"""The chat template for a model that has none."""

import copy
from typing import Any

_PLAIN = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def with_plain_template(tokenizer: Any, starts_with_bos: bool) -> Any:
    """A copy that shares the vocabulary, which takes seconds to copy where it is large."""
    clone = copy.copy(tokenizer)
    vars(clone).update({name: dict(value) for name, value in vars(clone).items() if type(value) is dict})
    clone.chat_template = ("{{ bos_token }}" if starts_with_bos else "") + _PLAIN
    return clone
