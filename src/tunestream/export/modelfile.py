"""An Ollama Modelfile. Ollama takes no Jinja, so its Go template is cut from chats that Jinja rendered."""

import json
import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

_SYSTEM, _MESSAGE, _ANSWER = "\ue000", "\ue001", "\ue002"
_FIELDS = {_SYSTEM: "{{ $.System }}", _MESSAGE: "{{ .Content }}"}
_CHAT = """{{- $first := true }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "assistant" }}{{ .Content }}
{{- else if eq .Role "user" }}
{{- if $.System }}%s
{{- else }}%s
{{- end }}{{ $first = false }}
{{- end }}
{{- end }}"""


def modelfile(tokenizer: Any, stops: Sequence[int], bos: str, chats: bool) -> str:
    """`bos` is what Ollama puts first by itself. Decoding is greedy, as it was when the model was scored."""
    template = (
        _CHAT % (_turn(tokenizer, _SYSTEM, bos), _turn(tokenizer, "", bos)) if chats else "{{ .Prompt }}"
    )
    words = [
        word for word in tokenizer.convert_ids_to_tokens(stops) if word.isprintable() and '"' not in word
    ]
    settings = ["temperature 0", "repeat_penalty 1", *(f'stop "{word}"' for word in words)]
    return f'FROM ./model.gguf\nTEMPLATE """{template}"""\n' + "".join(f"PARAMETER {s}\n" for s in settings)


def rendered(tokenizer: Any, user: str, system: str = "", answers: int = 0) -> str:
    turns = [("system", system)] * bool(system) + [("user", user), ("assistant", _ANSWER)] * (answers + 1)
    messages = [{"role": role, "content": content} for role, content in turns[:-1]]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def _turn(tokenizer: Any, system: str, bos: str) -> str:
    """A user's message, with all that lies between the answers around it."""
    from jinja2 import TemplateError

    try:
        only, chat = (rendered(tokenizer, _MESSAGE, system, answers).removeprefix(bos) for answers in (0, 2))
    except TemplateError:  # It takes no system turn.
        return _turn(tokenizer, "", bos) if system else "{{ .Content }}"
    first, middle, last = chat.split(_ANSWER)
    opening, later = _either(only, first), _either(last, middle)
    return "\n{{- if $first }}" + opening + "\n{{- else }}" + later + "\n{{- end }}"


def _either(if_last: str, otherwise: str) -> str:
    shared = len(commonprefix([if_last, otherwise]))  # noqa: RUF071
    start, last, other = map(_literal, (if_last[:shared], if_last[shared:], otherwise[shared:]))
    return start + ("{{ if $last }}" + last + "{{ else }}" + other + "{{ end }}" if last or other else "")


def _literal(text: str) -> str:
    """Go's strings hide braces and quotes from Ollama's parsers, which also drop unprintable signs."""

    def quoted(part: str) -> str:
        signs = json.dumps(part, ensure_ascii=False)
        return "{{ " + "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in signs) + " }}"

    parts = re.split(f"([{_SYSTEM}{_MESSAGE}])", text)
    return "".join(_FIELDS.get(part) or quoted(part) for part in parts if part)
