"""Messages as OpenAI, ShareGPT and their relatives store them, read as turns."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from tunestream.data.shapes import columns
from tunestream.data.shapes.calls import read_calls
from tunestream.data.shapes.cells import as_text, is_blank, opens_objects, structure
from tunestream.data.shapes.columns import ColumnNames, plain_name
from tunestream.data.shapes.items import Turn, Unusable
from tunestream.data.shapes.parts import as_openai_messages

_ROLES = {
    plain_name(name): role
    for role, names in {
        "system": ("system", "developer"),
        "user": ("user", "human", "prompter", "customer", "client"),
        "assistant": (
            "assistant",
            "gpt",
            "chatgpt",
            "bot",
            "chatbot",
            "model",
            "ai",
            "agent",
            "bard",
            "bing",
        ),
        "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
        "call": ("function_call", "tool_call"),
    }.items()
    for name in names
}
_KEYS = {
    "role": columns.ROLE,
    "content": columns.CONTENT,
    "calls": ("tool_calls", "function_call"),
    "weight": ("weight", "train", "training", "loss"),
    "name": ("name",),
    "tool_call_id": ("tool_call_id",),
    "reasoning_content": ("reasoning_content", "reasoning", "thinking"),
    "asked": columns.PROMPT,
    "answered": columns.COMPLETION,
}
_DETAILS = ("name", "tool_call_id", "reasoning_content")


@lru_cache(maxsize=256)
def _keys_of(names: tuple[str, ...]) -> dict[str, str]:
    found = ColumnNames(names)
    return {meaning: name for meaning, usual in _KEYS.items() if (name := found.find(usual)) is not None}


def messages_in(cell: Any) -> list[Any] | None:
    """The messages in a cell that might as well hold text, or None. JSON that is an answer stays text."""
    if isinstance(cell, str) and not opens_objects(cell):
        return None
    messages = _as_list(cell)
    if not messages or not isinstance(messages[0], Mapping):
        return None
    keys = _keys_of(tuple(messages[0]))
    says_something = "content" in keys or "calls" in keys
    known_role = "role" in keys and plain_name(as_text(messages[0][keys["role"]])) in _ROLES
    return messages if says_something and known_role else None


def read_turns(cell: Any) -> list[Turn]:
    messages = _as_list(cell)
    if messages is None:
        raise Unusable("its messages are not a list, nor valid JSON text of one")
    return [turn for message in messages for turn in _read_message(structure(message))]


def read_system(cell: Any) -> str:
    """A system prompt beside the messages, which Anthropic, Bedrock and Gemini store in parts."""
    parts = cell.get("parts", [cell]) if isinstance(cell, Mapping) else cell
    return _read_content(parts) if _are_parts(parts) else as_text(cell)


def _as_list(cell: Any) -> list[Any] | None:
    value = structure(cell)
    if isinstance(value, Mapping):
        name = ColumnNames(value).find(columns.MESSAGES)
        value = [value] if name is None else structure(value[name])
    return list(value) if isinstance(value, list | tuple) else None


def _read_message(message: Any) -> Iterator[Turn]:
    keys = _keys_of(tuple(message)) if isinstance(message, Mapping) else {}
    if "role" in keys:
        meant = {meaning: message[name] for meaning, name in keys.items()}
        yield from map(
            _read_turn, as_openai_messages(meant) if isinstance(meant.get("content"), list) else [meant]
        )
        return
    if "asked" in keys and "answered" in keys:
        message = [message[keys["asked"]], message[keys["answered"]]]
    if not isinstance(message, list | tuple) or len(message) != 2:
        raise Unusable("a message has no role")
    yield Turn("user", _read_content(message[0]))
    yield Turn("assistant", _read_content(message[1]), True)


def _read_turn(message: dict[str, Any]) -> Turn:
    given = as_text(message["role"])[:40]
    role = _ROLES.get(plain_name(given))
    if role is None:
        raise Unusable(f'the role "{given}" is none of system, user, assistant and tool')
    content, calls = message.get("content"), message.get("calls")
    if role == "call":
        role, content, calls = "assistant", None, calls or content
    text = as_text(content) if role == "tool" and not _are_parts(content) else _read_content(content)
    if len(message) == 2 and not calls:
        return Turn(role, text, role == "assistant")
    details = {key: value for key in _DETAILS if (value := as_text(message.get(key)))} or None
    if role != "assistant":
        return Turn(role, text, details=details)
    return Turn(role, text, _is_trained(message.get("weight")), read_calls(calls), details)


def _is_trained(weight: Any) -> bool:
    text = as_text(weight).strip().lower()
    try:
        return text in ("", "true") or (text != "false" and float(text) != 0)
    except ValueError:
        raise Unusable(f'the weight "{text[:40]}" is neither 0 nor 1') from None


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content)


def _read_content(content: Any) -> str:
    if isinstance(content, Mapping) and "type" in content and "text" in content:
        content = [content]
    return "".join(map(_read_part, content)) if isinstance(content, list | tuple) else as_text(content)


def _read_part(part: Any) -> str:
    if not isinstance(part, Mapping):
        return as_text(part)
    for key in ("text", "refusal"):
        if part.get(key) is not None:
            return as_text(part[key])
    kind = as_text(part.get("type"))[:40] or "unknown"
    raise Unusable(f'a message has a part of type "{kind}", and only text can be trained')


def up_to_last_answer(turns: list[Turn]) -> list[Turn]:
    """What follows the last trained turn teaches nothing."""
    answers = [index for index, turn in enumerate(turns) if turn.trained and not _is_empty(turn)]
    if not answers:
        if any(turn.trained for turn in turns):
            raise Unusable("the answer is empty")
        weighed_out = any(turn.role == "assistant" for turn in turns)
        raise Unusable("every assistant turn has weight 0" if weighed_out else "it has no assistant turn")
    kept = turns[: answers[-1] + 1]
    return [turn for turn in kept if turn.role != "assistant" or not _is_empty(turn)]


def _is_empty(turn: Turn) -> bool:
    return not turn.calls and is_blank(turn.content)
