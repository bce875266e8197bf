"""`key=value` on the command line."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tunestream.credentials import hide
from tunestream.errors import InputError

# Read as YAML, "{question}" would be a mapping and the revision 1234567 a number.
_ALWAYS_TEXT = {
    *("prompt", "completion", "chosen", "rejected", "text", "label", "system", "conversation", "group"),
    *("model", "revision", "chat_template", "out", "start_from", "path", "name", "pattern", "ray"),
    "text_pair",
}


def is_override(argument: str) -> bool:
    return re.match(r"[\w.\[\]/-]+=", argument) is not None


def parse_override(argument: str) -> tuple[str, Any]:
    key, _, text = argument.partition("=")
    is_list_of_models = key == "model" and text.startswith("[") and not os.path.exists(text)
    if key.rpartition(".")[2] in _ALWAYS_TEXT and text != "null" and not is_list_of_models:
        return key, text
    try:
        return key, YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError):
        if text.lstrip().startswith(("[", "{")):
            raise InputError(
                f"{key}: cannot read {hide(text)!r}. "
                f"Write a list as [8, 16] and a range as {{low: 1, high: 9}}."
            ) from None
        return key, text


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `values` with each dotted key set. `data.0.weight` and `data[0].weight` reach into lists."""
    for key, value in overrides.items():
        values = _with(values, re.sub(r"\[(\d+)\]", r".\1", key).split("."), value, key)
    return values


def _with(node: Any, path: list[str], value: Any, key: str, parent: str = "") -> Any:
    if not path:
        return value
    step, rest = path[0], path[1:]
    holds_sources = parent in ("data", "validation", "test")
    if holds_sources and node is not None and not isinstance(node, list):
        node = [node]
    if isinstance(node, list) and step.isdecimal():
        if int(step) >= len(node):
            raise InputError(f"{key}: {parent} has {len(node)} entries, counted from 0.")
        place = "source" if holds_sources else parent
        return [
            _with(item, rest, value, key, place) if i == int(step) else item for i, item in enumerate(node)
        ]
    if isinstance(node, list) and holds_sources:
        return [_with(source, path, value, key, "source") for source in node]
    if not isinstance(node, Mapping):
        shorthand = {"source": "path", "metric": "name", "reward": "name"}.get(parent)
        node = {shorthand: node} if shorthand and node is not None else {}
    return {**node, step: _with(node.get(step), rest, value, key, step)}
