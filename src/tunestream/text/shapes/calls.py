"""Tool calls, and the lists of tools that go with them."""

from collections.abc import Mapping
from itertools import starmap
from typing import Any

from tunestream.data.columns import plain_name
from tunestream.text.shapes.cells import as_text, is_blank, structure
from tunestream.text.shapes.items import Call, Tools, Unusable

_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_WRAPPERS = ("tools", "toolspec", "functiondeclarations")
_SETTINGS = ("cachepoint", "functioncallingconfig")
_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN")


def read_calls(cell: Any) -> tuple[Call, ...]:
    return tuple(map(_read_call, _objects(cell, "tool calls")))


def _read_call(call: Mapping[str, Any]) -> Call:
    function = _function(call, "a tool call")
    given = (function[key] for key in ("arguments", "parameters", "args") if function.get(key) is not None)
    return Call(function["name"], as_text(next(given, "")) or "{}", as_text(call.get("id")) or None)


def read_tools(cell: Any, *, is_wrapped: bool = False) -> Tools:
    """In the form that chat templates expect."""
    tools: list[dict[str, Any]] = []
    for entry in _objects(cell, "tools"):
        keys = {plain_name(key): value for key, value in entry.items() if value is not None}
        is_tool = "name" in keys or "function" in keys
        if not is_tool and (wrapper := next((key for key in _WRAPPERS if key in keys), None)):
            tools += read_tools(keys[wrapper], is_wrapped=True)
        elif is_tool or keys.keys().isdisjoint(_SETTINGS):
            function = _cleaned(_function(entry, "a tool"), _TYPES if is_wrapped else ())
            tools.append({"type": "function", "function": dict(starmap(_renamed, function.items()))})
    return tools


def _renamed(key: str, value: Any) -> tuple[str, Any]:
    schema = value.get("json", value) if isinstance(value, Mapping) else value
    return ("parameters", schema) if key in _SCHEMAS else (key, value)


def _cleaned(value: Any, types: tuple[str, ...]) -> Any:
    """Parquet gives every tool the keys of all the others, as nulls. Gemini writes `types` in capitals."""
    if not isinstance(value, Mapping):
        return [_cleaned(item, ()) for item in value] if isinstance(value, list) else value
    filled = ((key, item) for key, item in value.items() if item is not None)
    return {k: item.lower() if k == "type" and item in types else _cleaned(item, types) for k, item in filled}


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
