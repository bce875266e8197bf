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
    "weight": parts.WEIGHTS,
    "loss_weight": parts.MORE_WEIGHTS,
    "masked": parts.MASKS,
    "offsets": ("train_detail", "training_detail", "train_details"),
    "system": columns.SYSTEM,
    "name": ("name",),
    "tool_call_id": ("tool_call_id",),
    "reasoning_content": ("reasoning_content", "reasoning", "thinking"),
    "asked": columns.PROMPT,
    "answered": columns.COMPLETION,
}
_DETAILS = ("name", "tool_call_id", "reasoning_content")
_WITHOUT_CONTENT = (*columns.TURN, *columns.CONVERSATION, "type", "eot", "ipython", "time", "model")


@lru_cache(maxsize=256)
def _keys_of(names: tuple[str, ...]) -> dict[str, str]:
    found = ColumnNames(names)
    return {meaning: name for meaning, usual in _KEYS.items() if (name := found.find(usual)) is not None}


@lru_cache(maxsize=256)
def _unused_of(names: tuple[str, ...]) -> list[str]:
    keys = _keys_of(names)
    meanings = (
        keys.keys() - {"asked", "answered"}
        if "role" in keys
        else {"asked", "answered", "system", "weight", "loss_weight", "masked"}
    )
    used = [*(keys.get(meaning) for meaning in meanings), *ColumnNames(names).each(_WITHOUT_CONTENT)]
    return [name for name in names if name not in used and not columns.is_bookkeeping(name)]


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


def read_turns(cell: Any, noted: list[str]) -> list[Turn]:
    messages = _as_list(cell)
    if messages is None:
        raise Unusable("its messages are not a list, nor valid JSON text of one")
    turns = [turn for message in messages for turn in _read_message(structure(message), noted)]
    name = isinstance(cell, Mapping) and "role" not in cell and ColumnNames(cell).find(columns.SYSTEM)
    if name and not is_blank(system := read_system(cell[name])) and turns[:1] != [Turn("system", system)]:
        noted.append(remarks.CHANGED_IN_2 + "the system prompt of a logged request is read")
        return [Turn("system", system), *turns]
    return turns


def read_system(cell: Any) -> str:
    """A system prompt beside the messages, which Anthropic, Bedrock and Gemini store in parts."""
    content = cell.get("parts", [cell]) if isinstance(cell, Mapping) else cell
    content = list(parts.typed_parts(content, [])) if isinstance(content, list) else content
    return _read_content(content) if _are_parts(content) else as_text(cell)


def _as_list(cell: Any) -> list[Any] | None:
    value = structure(cell)
    if isinstance(value, Mapping):
        name = ColumnNames(value).find((*columns.MESSAGES, "contents"))
        value = [value] if name is None else structure(value[name])
    return list(value) if isinstance(value, list | tuple) else None


def _read_message(message: Any, noted: list[str]) -> Iterator[Turn]:
    meant: dict[str, Any] = {}
    if isinstance(message, Mapping):
        names = tuple(message)
        meant = {meaning: message[name] for meaning, name in _keys_of(names).items()}
        for name in _unused_of(names):
            if not is_empty(message[name]):
                if ColumnNames([name]).find(columns.MEDIA):
                    leave_out_media(noted)
                noted.append(f"{remarks.UNUSED_FIELD}{name}")
    if "system" in meant and not is_blank(system := read_system(meant["system"])):
        noted.append(remarks.CHANGED + "a system prompt inside a turn is read")
        yield Turn("system", system)
    if "role" in meant:
        if (
            "reasoning_content" in meant
            and meant["reasoning_content"]
            and _are_parts(meant["reasoning_content"])
        ):
            noted.append(remarks.CHANGED + "reasoning in parts is read as its text")
        for each in (
            parts.as_openai_messages(meant, noted) if isinstance(meant.get("content"), list) else [meant]
        ):
            yield _read_turn(each, noted)
        return
    if "asked" in meant and "answered" in meant:
        message = [meant["asked"], meant["answered"]]
    if not isinstance(message, list | tuple) or len(message) != 2:
        raise Unusable("a message has no role")
    yield Turn("user", _read_content(message[0]))
    answer = Turn("assistant", _read_content(message[1]), True)
    yield _with_masks(answer, meant, noted)


def _read_turn(message: dict[str, Any], noted: list[str]) -> Turn:
    given = as_text(message["role"])[:40]
    role = _ROLES.get(plain_name(given))
    if role is None:
        raise Unusable(f'the role "{given}" is none of system, user, assistant and tool')
    content, calls = message.get("content"), message.get("calls")
    if role == "call":
        role, content, calls = "assistant", None, calls or content
    text = as_text(content) if role == "tool" and not _are_parts(content) else _read_content(content)
    if len(message) == 2 and not calls and isinstance(content, str):
        return Turn(role, text, role == "assistant")
    details = {key: value for key in _DETAILS if (value := as_text(message.get(key)))} or None
    if details and _are_parts(thoughts := message.get("reasoning_content")) and thoughts:
        details["reasoning_content"] = _read_content(thoughts)
    if role != "assistant":
        return Turn(role, text, details=details)
    turn = Turn(role, text, parts.is_trained(message.get("weight")), read_calls(calls), details)
    return _with_masks(turn, message, noted) if turn.trained else turn


def _with_masks(answer: Turn, message: dict[str, Any], noted: list[str]) -> Turn:
    mask, offsets = message.get("masked"), message.get("offsets")
    if is_empty(offsets):
        stretches = parts.masked_parts(message.get("content"), mask)
    else:
        stretches = parts.parts_by_offsets(answer.content, offsets)
    if _are_parts(thoughts := message.get("reasoning_content")) and (masked := parts.masked_parts(thoughts)):
        stretches = (*masked, *(stretches or [(answer.content, True)]))
    trained = (
        all(parts.is_trained(message.get(key)) for key in ("weight", "loss_weight"))
        and (isinstance(mask, list) or not parts.is_masked(mask))
        and (not stretches or any(text.strip() for text, wanted in stretches if wanted))
    )
    if trained and not stretches:
        return answer
    noted.append(parts.MASKS_READ)
    return answer._replace(trained=trained, parts=stretches if trained else ())


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content)


def _read_content(content: Any) -> str:
    if isinstance(content, Mapping) and "type" in content and "text" in content:
        content = [content]
    return "".join(map(parts.read_part, content)) if isinstance(content, list | tuple) else as_text(content)


def up_to_last_answer(turns: list[Turn]) -> list[Turn]:
    """What follows the last trained turn teaches nothing."""
    answers = [index for index, turn in enumerate(turns) if turn.trained and not _is_empty(turn)]
    if not answers:
        if any(turn.trained for turn in turns):
            raise Unusable("the answer is empty")
        if any(turn.role == "assistant" for turn in turns):
            raise NotToLearn(remarks.ALL_MASKED)
        raise Unusable("it has no assistant turn")
    kept = turns[: answers[-1] + 1]
    return [turn for turn in kept if turn.role != "assistant" or not _is_empty(turn)]


def leave_out_media(noted: list[str]) -> None:
    noted.append(remarks.CHANGED_IN_2 + "a row with images, audio or video is left out")
    raise NotToLearn(remarks.MEDIA)


def check_questions(turns: list[Turn], noted: list[str]) -> None:
    if any(turn.role == "user" and is_blank(turn.content) for turn in turns):
        noted.append(remarks.CHANGED + "a row with an empty question is left out")
        raise Unusable("a question of the user is empty")


def _is_empty(turn: Turn) -> bool:
    return not turn.calls and is_blank(turn.content)
