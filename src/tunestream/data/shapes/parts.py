"""Anthropic's messages hold tool calls, results and reasoning as parts of their content."""

from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.data.shapes.cells import as_text


def as_openai_messages(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The message in OpenAI's format: each tool result is a message, and calls and reasoning are keys."""
    rest, said, calls, has_results = dict(message), [], [], False
    for part in message["content"]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "tool_use":
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part.get("input")})
        elif kind == "tool_result":
            has_results = True
            yield {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
        elif kind == "thinking":
            rest["reasoning_content"] = as_text(rest.get("reasoning_content")) + as_text(part.get("thinking"))
        else:
            said.append(part)
    if said or not has_results:
        yield rest | {"content": said} | ({"calls": calls} if calls else {})
