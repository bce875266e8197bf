"""Content in parts: text with masks of its own, and tool calls, results and reasoning among it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.data.columns import is_bookkeeping, plain_name
from tunestream.text import remarks
from tunestream.text.shapes.cells import as_mark, as_text, is_empty, structure
from tunestream.text.shapes.items import Parts, Turn, Unusable

WEIGHTS = ("weight", "train", "training", "loss")
MORE_WEIGHTS = (
    *("loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("trainable", "train_on_turn", "learn", "output_with_loss"),
)
MASKS = ("masked", "is_masked", "mask")
_TEXT_KEYS = {"type", "text", "value", "content", "cache_control", *WEIGHTS, *MORE_WEIGHTS, *MASKS}
_OPAQUE = {"cachepoint", "reasoningcontent", "thoughtsignature"}
"""Parts that hold nothing but a setting, or reasoning that only its API can read."""


def classify(part: Any) -> tuple[str, Any]:
    """Whether it is text, reasoning, a tool_call, a result or nothing, and the part in OpenAI's terms."""
    keys = {plain_name(k): v for k, v in part.items() if v is not None} if isinstance(part, Mapping) else {}
    match keys:
        # ms-swift's and Axolotl's
        case {"type": "text" | "reasoning" | "tool_call" as kind} if keys.keys() & {"value", "content"}:
            if "text" not in keys:
                words = keys.get("value", keys.get("content"))
                return kind, words if kind == "tool_call" else {**part, "text": words}
        # Anthropic's
        case {"type": "thinking"}:
            return "reasoning", {**part, "text": keys.get("thinking")}
        case {"type": "tool_use"}:
            return "tool_call", {"id": keys.get("id"), "name": keys.get("name"), "args": keys.get("input")}
        case {"type": "tool_result"}:
            return "result", {"content": keys.get("content"), "tool_call_id": keys.get("tooluseid")}
        case {"type": _}:
            pass
        # Gemini's and Bedrock's
        case {"thought": True}:
            return "reasoning", {"text": keys.get("text")}
        case {"reasoningcontent": {"reasoningText": {"text": thought}}}:
            return "reasoning", {"text": thought}
        case {"functioncall": Mapping() as call} | {"tooluse": Mapping() as call}:
            given = {"name": call.get("name"), "id": call.get("id") or call.get("toolUseId")}
            return "tool_call", {**given, "args": call.get("args") or call.get("input")}
        case {"functionresponse": Mapping() as result}:
            given = {"name": result.get("name"), "tool_call_id": result.get("id")}
            return "result", {"content": as_text(result.get("response")), **given}
        case {"toolresult": {"content": list(blocks)} as result}:
            said = "\n".join(map(_read_block, blocks))
            return "result", {"content": said, "tool_call_id": result.get("toolUseId")}
        case _ if keys and keys.keys() <= _OPAQUE:
            return "nothing", None
    return "text", part


def as_openai_messages(message: dict[str, Any], noted: list[str]) -> Iterator[dict[str, Any]]:
    """The message in OpenAI's format: each tool result is a message, and calls and reasoning are keys."""
    found = defaultdict[str, list[Any]](list)
    for kind, part in map(classify, message["content"]):
        found[kind].append(part)
        if kind == "text" and isinstance(part, Mapping) and part.get("type") == "text":
            unused = (name for name in part if name not in _TEXT_KEYS and not is_empty(part[name]))
            noted += [f"{remarks.UNUSED_FIELD}{name}" for name in unused if not is_bookkeeping(name)]
    yield from ({"role": "tool", **result} for result in found["result"])
    rest = message | {"content": found["text"], "calls": found["tool_call"] or message.get("calls")}
    if thoughts := found["reasoning"]:
        thoughts = [{"text": message.get("reasoning_content")}, *thoughts]
        rest["reasoning_content"] = [{**thought, "text": as_text(thought["text"])} for thought in thoughts]
    if found["text"] or not found["result"]:
        yield rest


def are_texts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content)


def read_content(content: Any) -> str:
    if isinstance(content, Mapping) and "type" in content and "text" in content:
        content = [content]
    return "".join(map(read_part, content)) if isinstance(content, list | tuple) else as_text(content)


def _read_block(block: Any) -> str:
    is_json = isinstance(block, Mapping) and block.get("json") is not None
    return as_text(block["json"]) if is_json else read_part(block)


def read_part(part: Any) -> str:
    if not isinstance(part, Mapping):
        return as_text(part)
    for key in ("text", "refusal"):
        if part.get(key) is not None:
            return as_text(part[key])
    keys = (key for key, value in part.items() if value is not None)
    kind = as_text(part.get("type") or next(keys, "unknown"))[:40]
    raise Unusable(f'a message has a part of type "{kind}", and only text can be trained')


def masked(answer: Turn, message: dict[str, Any]) -> Turn:
    """The answer, trained as far as the masks on its message and on that message's parts allow."""
    content, mask, offsets, thoughts = map(message.get, ("content", "masked", "offsets", "reasoning_content"))
    if not _is_wanted({**message, "masked": None if isinstance(mask, list) else mask}):
        return answer
    parts = masked_parts(content, mask) if is_empty(offsets) else _by_offsets(answer.content, offsets)
    if are_texts(thoughts) and (reasoning := masked_parts(thoughts)):
        parts = (*reasoning, *(parts or [(answer.content, True)]))
    is_trained = not parts or any(text.strip() for text, trained in parts if trained)
    return answer._replace(trained=True, parts=parts) if is_trained else answer


def masked_parts(content: Any, masks: Any = None) -> Parts:
    """Parts with marks of their own, or with a list of `masks` beside them. Empty if all are trained."""
    if not isinstance(content, list):
        return ()
    masks = masks if isinstance(masks, list) else [None] * len(content)
    if len(masks) != len(content):
        raise Unusable(f"a message has {len(content)} parts, but {len(masks)} masks")
    pairs = zip(content, masks, strict=True)
    parts = tuple((read_part(part), not _is_masked(mask) and _is_wanted(part)) for part, mask in pairs)
    return () if all(trained for _, trained in parts) else parts


def _by_offsets(text: str, details: Any) -> Parts:
    """Axolotl's `train_detail`: only what it names is trained, and each end offset is inclusive."""
    parts, position = [], 0
    try:
        wanted = (each for each in structure(details) if _is_wanted(each))
        for start, last in sorted((int(each["begin_offset"]), int(each["end_offset"])) for each in wanted):
            start, stop = max(start, position), max(last + 1, position)
            parts += [(text[position:start], False), (text[start:stop], True)]
            position = stop
    except (KeyError, TypeError, ValueError):
        raise Unusable("its train_detail is not a list of begin_offset, end_offset and train") from None
    return (*parts, (text[position:], False))


def _is_wanted(part: Any) -> bool:
    return not isinstance(part, Mapping) or (
        all(_is_trained(part[key]) for key in (*WEIGHTS, *MORE_WEIGHTS, "label") if key in part)
        and not any(_is_masked(part[key]) for key in MASKS if key in part)
    )


def _is_trained(weight: Any) -> bool:
    text = as_text(weight).strip().lower()
    try:
        return text in ("", "true") or (text != "false" and float(text) != 0)
    except ValueError:
        raise Unusable(f'the weight "{text[:40]}" is neither 0 nor 1') from None


def _is_masked(mask: Any) -> bool:
    if as_text(mask).strip() and as_mark(mask) is None:
        raise Unusable(f'the mask "{as_text(mask)[:40]}" is neither true nor false')
    return bool(as_mark(mask))
