"""Messages as OpenAI, ShareGPT and their relatives store them, read as turns."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from tunestream.data import columns
from tunestream.data.columns import ColumnNames, plain_name
from tunestream.text import remarks
from tunestream.text.shapes import parts
from tunestream.text.shapes.calls import read_calls
from tunestream.text.shapes.cells import as_text, is_blank, is_empty, opens_objects, structure
from tunestream.text.shapes.items import NotToLearn, Turn, Unusable
from tunestream.text.shapes.parts import MASKS, MORE_WEIGHTS, WEIGHTS

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer", "client"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "agent", "bard", "bing"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    "call": ("function_call", "tool_call"),
}
_ROLES = {plain_name(name): role for role, names in _ROLE_NAMES.items() for name in names}
_ANY_KEYS = {"system": columns.SYSTEM, "weight": WEIGHTS, "loss": MORE_WEIGHTS, "masked": MASKS}
_MESSAGE_KEYS = _ANY_KEYS | {
    "role": columns.ROLE,
    "content": columns.CONTENT,
    "calls": ("tool_calls", "function_call"),
    "offsets": ("train_detail", "training_detail", "train_details"),
    "name": ("name",),
    "tool_call_id": ("tool_call_id",),
    "reasoning_content": ("reasoning_content", "reasoning", "thinking"),
}
_EXCHANGE_KEYS = _ANY_KEYS | {"asked": columns.PROMPT, "answered": columns.COMPLETION}
"""Of an entry with no role, which holds a question and its answer."""
_WITHOUT_CONTENT = (*columns.TURN, *columns.CONVERSATION, "type", "eot", "ipython", "time", "model")


@lru_cache(maxsize=256)
def _keys_of(names: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """A message's keys by their meanings, and the keys that are unused."""
    found = ColumnNames(names)
    known = _MESSAGE_KEYS if found.find(columns.ROLE) else _EXCHANGE_KEYS
    keys = {meaning: name for meaning, usual in known.items() if (name := found.find(usual)) is not None}
    used = [*keys.values(), *found.each(_WITHOUT_CONTENT)]
    return keys, [name for name in names if name not in used and not columns.is_bookkeeping(name)]


def messages_in(cell: Any) -> list[Any] | None:
    """The messages in a cell that might as well hold text, or None. JSON that is an answer stays text."""
    if isinstance(cell, str) and not opens_objects(cell):
        return None
    messages = _as_list(cell)
    if not messages or not isinstance(messages[0], Mapping):
        return None
    keys, _ = _keys_of(tuple(messages[0]))
    says_something = "content" in keys or "calls" in keys
    return messages if says_something and plain_name(as_text(messages[0][keys["role"]])) in _ROLES else None


def read_turns(cell: Any, noted: list[str]) -> list[Turn]:
    messages = _as_list(cell)
    if messages is None:
        raise Unusable("its messages are not a list, nor valid JSON text of one")
    turns = [turn for message in messages for turn in _read_message(structure(message), noted)]
    # A logged request has its system prompt beside its messages.
    name = isinstance(cell, Mapping) and "role" not in cell and ColumnNames(cell).find(columns.SYSTEM)
    if name and not is_blank(system := read_system(cell[name])) and turns[:1] != [Turn("system", system)]:
        return [Turn("system", system), *turns]
    return turns


def read_system(cell: Any) -> str:
    """A system prompt beside the messages, which Anthropic, Bedrock and Gemini store in parts."""
    content = cell.get("parts", [cell]) if isinstance(cell, Mapping) else cell
    if isinstance(content, list):
        content = [part for part in content if parts.classify(part)[0] != "nothing"]
    return parts.read_content(content) if parts.are_texts(content) else as_text(cell)


def read_answer(cell: Any, noted: list[str]) -> list[Turn]:
    """A completion: text or JSON, messages, a logged response of an API, or SQuAD's answer spans."""
    if isinstance(cell, str) and "answer_start" not in cell:
        return [Turn("assistant", cell, True)]
    match cell:
        case (
            {"choices": [{"message": {"role": "assistant"} as message}, *_]}
            | {"candidates": [{"content": {"role": "model"} as message}, *_]}
            | {"output": {"message": {"role": "assistant"} as message}}
        ):
            return read_turns([message], noted)
    if not isinstance(cell, str) and (messages := messages_in(cell)):
        return read_turns(messages, noted)
    match structure(cell):
        case {"text": text, "answer_start": _} | [{"text": text, "answer_start": _}, *_]:
            cell = next(iter(text), "") if isinstance(text, list) else text
    return [Turn("assistant", as_text(cell), True)]


def _as_list(cell: Any) -> list[Any] | None:
    value = structure(cell)
    if isinstance(value, Mapping):
        name = ColumnNames(value).find((*columns.MESSAGES, "contents"))
        value = [value] if name is None else structure(value[name])
    return list(value) if isinstance(value, list | tuple) else None


def _read_message(message: Any, noted: list[str]) -> Iterator[Turn]:
    if isinstance(message, list | tuple) and len(message) == 2:
        message = {"prompt": message[0], "completion": message[1]}
    keys, unused = _keys_of(tuple(message) if isinstance(message, Mapping) else ())
    meant = {meaning: message[name] for meaning, name in keys.items()}
    for name in unused:
        if not is_empty(message[name]):
            if ColumnNames([name]).find(columns.MEDIA):
                raise NotToLearn(remarks.MEDIA)
            noted.append(f"{remarks.UNUSED_FIELD}{name}")
    if "system" in meant and not is_blank(system := read_system(meant["system"])):
        yield Turn("system", system)
    if "asked" in meant and "answered" in meant:
        yield Turn("user", parts.read_content(meant["asked"]))
        yield parts.masked(Turn("assistant", parts.read_content(meant["answered"])), meant)
    elif "role" not in meant:
        raise Unusable("a message has no role")
    elif isinstance(meant.get("content"), list):
        yield from map(_read_turn, parts.as_openai_messages(meant, noted))
    else:
        yield _read_turn(meant)


def _read_turn(message: dict[str, Any]) -> Turn:
    given = as_text(message["role"])[:40]
    role = _ROLES.get(plain_name(given))
    if role is None:
        raise Unusable(f'the role "{given}" is none of system, user, assistant and tool')
    content, calls = message.get("content"), message.get("calls")
    if role == "call":
        role, content, calls = "assistant", None, calls or content
    if len(message) == 2 and isinstance(content, str):
        return Turn(role, content, role == "assistant")
    is_data = role == "tool" and not parts.are_texts(content)
    text = as_text(content) if is_data else parts.read_content(content)
    details = {key: as_text(message.get(key)) for key in ("name", "tool_call_id", "reasoning_content")}
    if parts.are_texts(thoughts := message.get("reasoning_content")) and thoughts:
        details["reasoning_content"] = parts.read_content(thoughts)
    turn = Turn(role, text, details={key: value for key, value in details.items() if value} or None)
    return parts.masked(turn._replace(calls=read_calls(calls)), message) if role == "assistant" else turn
