"""The error for a study that has changed, with the command for a new study that starts from it."""

import re
import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from tunestream import wording
from tunestream.credentials import drop_from, hide_words, may_name_a_credential
from tunestream.errors import InputError


class ChangedStudyError(InputError):
    """`changes` are sentences. With `teaches`, the message suggests `start_from`."""

    def __init__(
        self, folder: Path | None, changes: Sequence[str], is_tune: bool = False, teaches: bool = True
    ) -> None:
        super().__init__(folder, changes, is_tune, teaches)
        self._name, self._changes = wording.short_path(folder) if folder else "The folder", changes
        self._is_tune, self._way = is_tune, {"out": _next_name(folder)} if folder else {}
        if folder and teaches:
            self._way["start_from"] = self._name

    def __str__(self) -> str:
        if self._is_tune:
            return self._with("pass", ", ".join(f"{key}={value!r}" for key, value in self._way.items()))
        return self._with("add", shlex.join(self._settings))

    def for_command(self, arguments: Sequence[str]) -> str:
        """The message with the whole command line to run, unless that may hold credentials."""
        if arguments[0] not in ("run", "sweep"):
            return self._with("", "")
        flags = [word for key, value in self._way.items() for word in (f"--{key.replace('_', '-')}", value)]
        way = self._settings if arguments[0] == "run" else flags
        if drop_from(hide_words(arguments)) != list(arguments) or any(map(may_name_a_credential, arguments)):
            return self._with("add", shlex.join(way))
        end = arguments.index("--") if "--" in arguments else len(arguments)
        kept = [
            argument
            for before, argument in zip(["", *arguments], arguments[:end], strict=False)
            if not {before, argument.partition("=")[0]} & {"--out", "--start-from"}
            and not (arguments[0] == "run" and argument.startswith(("out=", "start_from=")))
        ]
        return self._with("run", shlex.join(["tunestream", *kept, *way, *arguments[end:]]))

    @property
    def _settings(self) -> list[str]:
        return [f"{key}={value}" for key, value in self._way.items()]

    def _with(self, verb: str, way: str) -> str:
        goal = "a new study from what it found" if "start_from" in self._way else "a new study"
        lines = [
            f"{self._name} holds a study that differs from this one:",
            *(f"  {wording.printable(change)}" for change in self._changes),
            "Its trials are kept. Undo the change to go on with it."
            + f" To start {goal}, {verb}:\n  {way}" * bool(way),
        ]
        return "\n".join(lines)


def _next_name(folder: Path) -> str:
    """The first free name among study-2, study-3 and so on."""
    first = Path(re.sub(r"-\d+$", "", str(folder)))
    names = (Path(f"{first if (first / 'study.db').exists() else folder}-{number}") for number in count(2))
    return wording.short_path(next(name for name in names if not name.exists()))
