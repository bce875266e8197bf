"""Tool calls, and the lists of tools that go with them."""

from collections.abc import Iterator, Mapping
from typing import Any

from tunestream.data.columns import plain_name
from tunestream.text.shapes.cells import as_text, is_blank, structure
from tunestream.text.shapes.items import Call, Tools, Unusable

_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_WRAPPERS = ("tools", "toolspec", "functiondeclarations")
_SETTINGS = ("cachepoint", "functioncallingconfig")
_TYPES = ("OBJECT", "ARRAY", "STRING", "NUMBER", "INTEGER", "BOOLEAN")


def read_calls(cell: Any) -> tuple[Call, ...]:
    return tuple(_read_call(call) for call in _objects(cell, "tool calls"))


def _read_call(call: Mapping[str, Any]) -> Call:
    function = _function(call, "a tool call")
    given = (function[key] for key in ("arguments", "parameters", "args") if function.get(key) is not None)
    return Call(function["name"], as_text(next(given, "")) or "{}", as_text(call.get("id")) or None)


def read_tools(cell: Any) -> Tools:
    """In the form that chat templates expect."""
    functions = [_function(tool, "a tool") for tool in _unwrapped(cell)]
    return [{"type": "function", "function": dict(_renamed(_without_nulls(each)))} for each in functions]


def _unwrapped(cell: Any) -> Iterator[Mapping[str, Any]]:
    for entry in _objects(cell, "tools"):
        keys = {plain_name(key): value for key, value in entry.items() if value is not None}
        if "name" in keys or "function" in keys:
            yield entry
        elif wrapper := next((key for key in _WRAPPERS if key in keys), None):
            yield from map(_with_json_types, _unwrapped(keys[wrapper]))
        elif keys.keys().isdisjoint(_SETTINGS):
            yield entry


def _renamed(function: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in function.items():
        if key in _SCHEMAS:
            yield "parameters", value.get("json", value) if isinstance(value, Mapping) else value
        else:
            yield key, value


def _with_json_types(value: Any) -> Any:
    """Gemini writes a schema's types in capitals."""
    if not isinstance(value, Mapping):
        return value
    return {k: v.lower() if k == "type" and v in _TYPES else _with_json_types(v) for k, v in value.items()}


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
