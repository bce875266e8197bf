"""The error for a study that has changed, with the way to a new study that starts from it."""

import re
import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from tunestream import wording
from tunestream.errors import InputError


class ChangedStudyError(InputError):
    """`changes` are sentences. With `teaches`, the message suggests `start_from`."""

    def __init__(
        self, folder: Path | None, changes: Sequence[str], is_tune: bool = False, teaches: bool = True
    ) -> None:
        name = wording.short_path(folder) if folder else "The folder"
        lines = [f"{name} holds a study that differs from this one:"]
        lines += [f"  {wording.printable(change)}" for change in changes]
        lines += ["Its trials are kept. Undo the change to go on with it."]
        if folder:
            way = {"out": _next_name(folder)} | ({"start_from": name} if teaches else {})
            lines += [f"To start a new study{' from what it found' * teaches}, {_spelled(way, is_tune)}"]
        super().__init__("\n".join(lines))


def _spelled(way: dict[str, str], is_tune: bool) -> str:
    if not is_tune:
        return "add:\n  " + shlex.join(f"{key}={value}" for key, value in way.items())
    flags = shlex.join(word for key, value in way.items() for word in (f"--{key.replace('_', '-')}", value))
    keywords = ", ".join(f"{key}={value!r}" for key, value in way.items())
    return f"give a sweep {flags}, or pass to tune():\n  {keywords}"


def _next_name(folder: Path) -> str:
    """The first free name among study-2, study-3 and so on."""
    first = Path(re.sub(r"-\d+$", "", str(folder)))
    names = (Path(f"{first if (first / 'study.db').exists() else folder}-{number}") for number in count(2))
    return wording.short_path(next(name for name in names if not name.exists()))
