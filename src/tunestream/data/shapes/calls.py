"""Tool calls, and the lists of tools that go with them."""

from collections.abc import Mapping
from typing import Any

from tunestream.data.shapes.cells import as_text, is_blank, structure
from tunestream.data.shapes.items import Call, Tools, Unusable

_TOOL_KEYS = {"input_schema": "parameters"}  # Anthropic's name.


def read_calls(cell: Any) -> tuple[Call, ...]:
    return tuple(_read_call(call) for call in _objects(cell, "tool calls"))


def _read_call(call: Mapping[str, Any]) -> Call:
    function = _function(call, "a tool call")
    given = (function[key] for key in ("arguments", "parameters", "args") if function.get(key) is not None)
    return Call(function["name"], as_text(next(given, "")) or "{}", as_text(call.get("id")) or None)


def read_tools(cell: Any) -> Tools:
    """In the form that chat templates expect."""
    functions = [_function(tool, "a tool") for tool in _objects(cell, "tools")]
    renamed = ({_TOOL_KEYS.get(key, key): value for key, value in each.items()} for each in functions)
    return [{"type": "function", "function": _without_nulls(function)} for function in renamed]


def _objects(cell: Any, what: str) -> list[Mapping[str, Any]]:
    value = structure(cell)
    if not isinstance(value, list | tuple | Mapping) and as_text(value).strip() in ("", "null"):
        return []
    objects = [structure(item) for item in value] if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, Mapping) for item in objects):
        raise Unusable(f"its {what} are not JSON objects")
    return objects


def _function(entry: Mapping[str, Any], what: str) -> Mapping[str, Any]:
    function = structure(entry.get("function")) or entry
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or is_blank(name):
        raise Unusable(f"{what} has no name")
    return function


def _without_nulls(value: Any) -> Any:
    """Parquet and Arrow give every tool the keys of all the others, filled with nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
