"""What differs between the study in a folder and the one asked for, in sentences."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunestream import wording
from tunestream.urls import redact

_ABSENT = object()
_ROLES = {
    "data": "training data",
    "validation": "validation set",
    "test": "test set",
    "guard": "guard's data",
}


@dataclass(frozen=True)
class Side:
    """One of the two studies."""

    identity: Mapping[str, Any]
    study: Mapping[str, Any] = field(default_factory=dict)
    """The study file's keys, which have the paths that an identity leaves out."""

    def path(self, role: str, name: str) -> str | None:
        sources = (self.study.get("guard") or {}).get("data") if role == "guard" else self.study.get(role)
        path = next((source.get("path") for source in sources or () if source["name"] == name), None)
        return path and wording.short_place(redact(path))


def differences(stored: Side, given: Side, folder: str) -> Iterator[str]:
    """For the top-level keys that both identities have."""
    for key, now in given.identity.items():
        if key not in stored.identity or _same(was := stored.identity[key], now):
            continue
        if key == "guard" and was and now:
            yield from _sources(key, was["data"], now["data"], stored, given, folder)
            yield from _values(was | {"data": None}, now | {"data": None}, key)
        elif key == "guard":
            yield f"The guard was {'removed' if was else 'added'}."
        elif key in _ROLES:
            yield from _sources(key, was, now, stored, given, folder)
        elif key == "content":
            yield from _contents(was, now, given, folder)
        elif key == "model":
            yield from _model(was, now, stored)
        elif key == "chat_template":
            yield "The chat template changed."
        elif key == "metric" and was["name"] != now["name"]:
            yield f"The metric changed from {was['name']} to {now['name']}."
        elif key == "metric" and was.get("code") != now.get("code"):
            yield f"The code of the metric {now['name']} changed."
        else:
            yield from _values(was, now, key)


def _sources(
    role: str, was: dict[str, Any], now: dict[str, Any], stored: Side, given: Side, folder: str
) -> Iterator[str]:
    if was.keys() != now.keys():
        before, after = (
            wording.listed([side.path(role, name) or name for name in names]) or "a part of the training data"
            for side, names in ((stored, was), (given, now))
        )
        yield f"The {_ROLES[role]} changed from {before} to {after}.{_to_score(role, [*now], given, folder)}"
    for name in (name for name in now if name in was):
        for sentence in _values(was[name], now[name], ""):
            yield f"For {name} in the {_ROLES[role]}, {sentence}"


def _contents(was: dict[str, Any], now: dict[str, Any], given: Side, folder: str) -> Iterator[str]:
    for label in was | now:
        if was.get(label, _ABSENT) != now.get(label, _ABSENT):
            role, _, name = label.partition("/")
            yield (
                f"In the {_ROLES[role]}, {name} has changed: its rows, or a function that reads them, "
                f"are not those that the study began with.{_to_score(role, [name], given, folder)}"
            )


def _to_score(role: str, names: list[str], given: Side, folder: str) -> str:
    if role != "test" or not names:
        return ""
    flags = [word for name in names for word in ("--data", given.path(role, name) or "PATH")]
    return f" To score the model on it, run `{shlex.join(['tunestream', 'eval', folder, *flags])}`."


def _model(was: dict[str, Any], now: dict[str, Any], stored: Side) -> Iterator[str]:
    before = was.get("id") or wording.short_place(str(stored.study.get("model", "a folder")))
    if "files" in was and "files" in now:
        yield f"The model changed: its files are not those that {before} had when the study began."
    elif was.get("id") != now.get("id"):
        yield f"The model changed from {before} to {now.get('id', 'one in a folder')}."
    elif was.get("commit") and was["commit"] != now.get("commit"):
        yield f"The model {before} is at another commit. The study began with revision={was['commit']}."
    else:
        yield from _values(was, now, "model")


def _values(was: Any, now: Any, place: str) -> Iterator[str]:
    """A sentence for each dotted key whose JSON values differ."""
    if _same(was, now):
        return
    if all(isinstance(value, dict) or value is _ABSENT for value in (was, now)):
        was, now = ({} if value is _ABSENT else value for value in (was, now))
        if was or now:
            for key in was | now:
                inner = f"{place}.{key}" if place else key
                yield from _values(was.get(key, _ABSENT), now.get(key, _ABSENT), inner)
            return
    if was is _ABSENT:
        yield f"{place} was not set, and is now {_short(now)}."
    elif now is _ABSENT:
        yield f"{place} was {_short(was)}, and is no longer set."
    else:
        yield f"{place} changed from {_short(was)} to {_short(now)}."


def _same(was: Any, now: Any) -> bool:
    """Also compares as JSON text, since NaN differs from itself."""
    return bool(was == now) or (_ABSENT not in (was, now) and json.dumps(was) == json.dumps(now))


def _short(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-75:]}"
