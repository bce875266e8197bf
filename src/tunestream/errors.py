"""The errors that tunestream raises on purpose. Each message names the cause and the fix."""

import glob
import os
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import Any

from tunestream.urls import redact_words


class TunestreamError(Exception):
    """The root of them all. The command line prints the message alone and exits with status 1."""

    def __str__(self) -> str:
        """Any message may quote a URL that was given in the wrong place."""
        return redact_words(super().__str__())

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle without calling `__init__`, so that any subclass can come back from a worker."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class WorkerLost(TunestreamError):
    """This process can't go on with its trial. A worker ends, and another runs the segment again."""


class InputError(TunestreamError, ValueError):
    """The user's input is at fault: exit status 2."""


def suggest(word: str, known: Iterable[str], elsewhere: Iterable[str] = ()) -> str:
    """A sentence that offers the word nearest to `word`, or else all the known ones."""
    known = list(known)
    if nearest := get_close_matches(word, [*known, *elsewhere], n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(known)}."


def whole_number(name: str, value: Any, least: int | None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and (least is None or int(value) >= least):
        return int(value)
    limit = "" if least is None else f", {least} or more"
    raise InputError(f"{name}: got {value!r}. Give a whole number{limit}.")


def no_such_file(path: str) -> InputError:
    folder, name = os.path.split(path.removeprefix(os.getcwd() + os.sep))
    close = get_close_matches(name, glob.glob("*", root_dir=folder or None), n=1)
    advice = f'Did you mean "{os.path.join(folder, close[0])}"?' if close else "Check the path."
    return InputError(f"{os.path.join(folder, name)}: no such file or folder. {advice}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module}, which is not installed.\n"
            f"Install tunestream with its [{extra}] extra, or run: pip install {module.split('.')[0]}"
        ) from error
