"""What differs between the study in a folder and the one asked for, in sentences."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from tunestream import wording
from tunestream.urls import redact

_ABSENT = object()
_ROLES = {"data": "training data", "validation": "validation set", "test": "test set"}
_HASHES = {
    "chat_template": "The chat template",
    "metric.code": "The code of the metric",
    "model.files": "The model's files",
    "base_model.files": "The base model's files",
}
"""The dotted keys whose values would tell a reader nothing."""
_Values = Mapping[str, Any]


def differences(
    stored: _Values, given: _Values, studies: tuple[_Values, _Values], folder: str
) -> Iterator[str]:
    """For the top-level keys that both identities have. `studies` hold the paths that those leave out."""
    for key, now in given.items():
        was = stored.get(key, now)
        if key in _ROLES and was.keys() != now.keys():
            before, after = (_paths(study.get(key) or ()) for study in studies)
            command = shlex.join(
                ["tunestream", "eval", folder, *(w for path in after for w in ("--data", path))]
            )
            advice = f" To score the model on it, run `{command}`." * bool(key == "test" and after)
            old, new = (
                wording.listed(paths) or "a part of the training data"
                for paths in (before or [*was], after or [*now])
            )
            yield f"The {_ROLES[key]} changed from {old} to {new}.{advice}"
        elif key == "content":
            for label in (label for label in was | now if was.get(label, _ABSENT) != now.get(label, _ABSENT)):
                yield f"The source {label} has changed: its rows, or a function that reads them."
        else:
            yield from _values(was, now, key)


def _paths(sources: Any) -> list[str]:
    return [wording.short_place(redact(source.get("path") or source["name"])) for source in sources]


def _values(was: Any, now: Any, place: str) -> Iterator[str]:
    """A sentence for each dotted key whose JSON values differ."""
    if was == now or _text(was) == _text(now):  # NaN differs from itself.
        return
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _values(was.get(key, _ABSENT), now.get(key, _ABSENT), f"{place}.{key}")
    elif place in _HASHES:
        yield f"{_HASHES[place]} changed."
    else:
        before, after = (t if len(t) <= 200 else f"{t[:120]} ... {t[-75:]}" for t in map(_text, (was, now)))
        advice = " To go on, give the former as the revision." * place.endswith("model.commit")
        yield f"{place} changed from {before} to {after}.{advice}"


def _text(value: Any) -> str:
    return "unset" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
