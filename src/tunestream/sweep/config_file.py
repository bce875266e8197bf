"""A trainer's YAML or JSON configuration, of which each trial gets a copy."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from tunestream.config.load import read_yaml
from tunestream.credentials import hide_in
from tunestream.errors import InputError
from tunestream.sweep.placeholders import fill, names_in

SUFFIXES = (".yaml", ".yml", ".json")


class _Representer(RoundTripRepresenter):
    def represent_float(self, data: Any) -> Any:
        """PyYAML takes 1e-05 for text, and 1.0e-05 for a number."""
        text = re.sub(r"^(-?\d+)e", r"\1.0e", super().represent_float(data).value)
        return self.represent_scalar("tag:yaml.org,2002:float", text)


_Representer.add_representer(float, _Representer.represent_float)


def _yaml() -> YAML:
    """A round-trip loader: untouched values keep their spelling, so the trainer reads them as before."""
    yaml = YAML(pure=True)
    yaml.Representer, yaml.preserve_quotes, yaml.width = _Representer, True, 4096
    return yaml


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        values = read_yaml(path, "configuration", yaml=_yaml())
        if not isinstance(values, dict):
            raise InputError(f"{path} holds no keys to set. Name the trainer's configuration with --config.")
        self._text = path.read_bytes()
        self.leaves: dict[str, Any] = json.loads(json.dumps(dict(_leaves(values)), default=str))
        """Each value by its dotted key."""
        public = hide_in(self.leaves).items()
        self.hidden = {
            key: text for key, text in public if isinstance(text, str) and text != self.leaves[key]
        }
        """The leaves that hold credentials, with those hidden."""

    def has(self, key: str) -> bool:
        key = ".".join(_parts(key))
        return any(leaf == key or leaf.startswith(f"{key}.") for leaf in self.leaves)

    def copy(self, settings: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        """Its text, with placeholders filled from `values`, and each dotted key of `settings` set."""
        is_json = self.path.suffix == ".json"
        try:
            root = json.loads(self._text) if is_json else _yaml().load(self._text)
        except ValueError as error:
            raise InputError(f"{self.path} is not valid JSON: {error}. Mend it, or name it .yaml.") from None
        filled = {}
        for key, text in self.leaves.items():
            if isinstance(text, str) and (names := values.keys() & names_in(text)):
                filled[key] = values[text[1:-1]] if text[1:-1] in names else fill(text, values)
        for key, value in (filled | dict(settings)).items():
            self._set(root, key, _quoted(value))
        if is_json:
            return json.dumps(root, indent=2) + "\n"
        _yaml().dump(root, text := io.StringIO())
        return text.getvalue()

    def _set(self, root: Any, key: str, value: Any) -> None:
        """Set a dotted key. Setting an anchor also sets its aliases, but not the other way round."""
        node, parts = root, _parts(key)
        while parts:
            place: Any = parts.pop(0)
            if isinstance(node, dict):
                if (dotted := ".".join([place, *parts])) in node:  # A key with dots of its own.
                    place, parts = dotted, []
                place = next((known for known in node if str(known) == place), place)
                if parts and node.get(place) is None:
                    node[place] = {}
            elif isinstance(node, list) and place.isdecimal() and int(place) < len(node):
                place = int(place)
            else:
                raise InputError(f'{key}: in {self.path}, {node!r} has no "{place}". Check the key.')
            old = node.get(place) if isinstance(node, dict) else node[place]
            places = list(_places_of(old, root)) if hasattr(old, "anchor") else []
            is_alias = bool(places) and not (places[0][0] is node and places[0][1] == place)
            if not parts:
                for holder, name in places if places and not is_alias else [(node, place)]:
                    holder[name] = value
                return
            if is_alias and isinstance(old, CommentedMap | CommentedSeq):
                node[place] = type(old)(old)
                node[place].yaml_set_ctag(old.tag)
            node = node[place]


def _children(node: Any) -> list[tuple[Any, Any]]:
    return list(node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ())


def _places_of(value: Any, node: Any) -> Iterator[tuple[Any, Any]]:
    """Each collection that holds this very object, and its key there. The first is its anchor's."""
    for name, child in _children(node):
        yield from [(node, name)] if child is value else _places_of(value, child)


def _parts(key: str) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", key).split(".")


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    children = _children(node)
    if key and [(type(name), value) for name, value in children] == [(str, None)] and node.fa.flow_style():
        yield key, f"{{{children[0][0]}}}"  # YAML reads an unquoted {lr} as a mapping.
    elif children:
        for name, value in children:
            yield from _leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


def _quoted(value: Any) -> Any:
    """PyYAML reads an unquoted no as false."""
    if isinstance(value, dict):
        return {key: _quoted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item) for item in value]
    return DoubleQuotedScalarString(value) if isinstance(value, str) else value
