"""Content in parts: text with masks of its own, and tool calls, results and reasoning among it."""

from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.data.columns import is_bookkeeping, plain_name
from tunestream.text import remarks
from tunestream.text.shapes.calls import PARTS_READ
from tunestream.text.shapes.cells import as_mark, as_text, is_empty, structure
from tunestream.text.shapes.items import Parts, Unusable

WEIGHTS = ("weight", "train", "training", "loss")
MORE_WEIGHTS = (
    "loss_weight",
    "loss_scale",
    "loss_mask",
    "step_loss_mask",
    "trainable",
    "train_on_turn",
    "learn",
    "output_with_loss",
)
MASKS = ("masked", "is_masked", "mask")
_TEXT_KEYS = {"type", "text", "value", "content", "cache_control", *WEIGHTS, *MORE_WEIGHTS, *MASKS}
_OPAQUE = {"cachepoint", "reasoningcontent", "thoughtsignature"}
"""Parts that hold nothing but a setting, or reasoning that only its API can read."""
MASKS_READ = remarks.CHANGED + "masks on turns and on parts of turns are followed"
_VALUES_READ = remarks.CHANGED + 'parts with a "value" or a "content" are read'


def as_openai_messages(message: dict[str, Any], noted: list[str]) -> Iterator[dict[str, Any]]:
    """The message in OpenAI's format: each tool result is a message, and calls and reasoning are keys."""
    rest, said, calls, has_results = dict(message), [], [], False
    thoughts: list[dict[str, Any]] = []
    for part in typed_parts(message["content"], noted):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("text", "reasoning", "tool_call"):
            value = part.get("content") if part.get("value") is None else part["value"]
            if value is None or part.get("text") is not None:
                kind = "text"
            else:
                part = {**part, "text": value}
                noted.append(_VALUES_READ)
        if kind == "tool_use":
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
        elif kind == "tool_call":
            calls.append(part["text"])
        elif kind == "tool_result":
            has_results = True
            result = {"content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            yield {"role": "tool", "name": part.get("function"), **result}
        elif kind in ("thinking", "reasoning"):
            thought = part.get("thinking" if kind == "thinking" else "text")
            thoughts.append({**part, "text": as_text(thought)})
        else:
            said.append(part)
        if kind == "text":
            unused = (name for name in part if name not in _TEXT_KEYS and not is_empty(part[name]))
            noted += [f"{remarks.UNUSED_FIELD}{name}" for name in unused if not is_bookkeeping(name)]
    if thoughts:
        rest["reasoning_content"] = [{"text": as_text(rest.get("reasoning_content"))}, *thoughts]
    if said or not has_results:
        yield rest | {"content": said} | ({"calls": calls} if calls else {})


def typed_parts(content: list[Any], noted: list[str]) -> Iterator[Any]:
    """Gemini and Bedrock tell a part's type by its key. Those parts are given as Anthropic has them."""
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") is not None:
            yield part
            continue
        match {plain_name(key): value for key, value in part.items() if value is not None}:
            case {"thought": True}:
                yield {"type": "thinking", "thinking": part.get("text")}
            case {"reasoningcontent": {"reasoningText": {"text": thought}}}:
                yield {"type": "thinking", "thinking": thought}
            case {"functioncall": Mapping() as call} | {"tooluse": Mapping() as call}:
                given = {
                    "id": call.get("id") or call.get("toolUseId"),
                    "input": call.get("args") or call.get("input"),
                }
                yield {"type": "tool_use", "name": call.get("name"), **given}
            case {"functionresponse": Mapping() as result}:
                given = {"tool_use_id": result.get("id"), "content": as_text(result.get("response"))}
                yield {"type": "tool_result", "function": result.get("name"), **given}
            case {"toolresult": {"content": list(blocks)} as result}:
                said = map(_read_block, blocks)
                yield {
                    "type": "tool_result",
                    "tool_use_id": result.get("toolUseId"),
                    "content": "\n".join(said),
                }
            case keys if not keys or keys.keys() - _OPAQUE:
                yield part
                continue
        noted.append(PARTS_READ)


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


def is_trained(weight: Any) -> bool:
    text = as_text(weight).strip().lower()
    try:
        return text in ("", "true") or (text != "false" and float(text) != 0)
    except ValueError:
        raise Unusable(f'the weight "{text[:40]}" is neither 0 nor 1') from None


def is_masked(mask: Any) -> bool:
    if as_text(mask).strip() and as_mark(mask) is None:
        raise Unusable(f'the mask "{as_text(mask)[:40]}" is neither true nor false')
    return bool(as_mark(mask))


def masked_parts(content: Any, masks: Any = None) -> Parts:
    """Parts with marks of their own, or with a list of `masks` beside them. Empty if all are trained."""
    if not isinstance(content, list):
        return ()
    masks = masks if isinstance(masks, list) else [None] * len(content)
    if len(masks) != len(content):
        raise Unusable(f"a message has {len(content)} parts, but {len(masks)} masks")
    parts = tuple(
        (read_part(part), not is_masked(mask) and _is_wanted(part))
        for part, mask in zip(content, masks, strict=True)
    )
    return () if all(trained for _, trained in parts) else parts


def _is_wanted(part: Any) -> bool:
    return not isinstance(part, Mapping) or (
        all(is_trained(part.get(key)) for key in (*WEIGHTS, *MORE_WEIGHTS, "label"))
        and not any(is_masked(part.get(key)) for key in MASKS)
    )


def parts_by_offsets(text: str, details: Any) -> Parts:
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
