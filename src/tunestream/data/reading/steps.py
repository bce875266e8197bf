"""A source's `filter` and `transform`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tunestream.config.functions import load_function
from tunestream.config.source import Source
from tunestream.data.rows import BadRow, Row
from tunestream.errors import InputError
from tunestream.urls import redact


class Steps:
    def __init__(self, source: Source) -> None:
        self.filter = None if source.filter is None else load_function(source.filter)
        self.transform = load_function(source.transform) if source.transform else None
        self.any = self.filter is not None or self.transform is not None

    def code(self) -> str:
        """Their own source text. What they call or read shows only in the rows that they return."""
        texts = []
        for function in filter(None, (self.filter, self.transform)):
            with suppress(OSError, TypeError):  # Such as a function that was made in a shell.
                texts.append(inspect.getsource(function))
        return "".join(texts)

    def apply(self, row: Row, locate: Callable[[int], str], place: int) -> Row:
        if row is None or isinstance(row, BadRow):
            return row
        if self.filter is not None and not _call("filter", self.filter, row, locate, place):
            return None
        if self.transform is None:
            return row
        result = _call("transform", self.transform, row, locate, place)
        if not isinstance(result, Mapping):
            raise InputError(
                f'{locate(place)}: the transform "{_name_of(self.transform)}" returned {result!r:.60}. '
                "It must return the row as a dict. To drop rows, use a filter."
            )
        return result


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _call(role: str, function: Callable[..., Any], row: Row, locate: Callable[[int], str], place: int) -> Any:
    try:
        result = function(row)
        return bool(result) if role == "filter" else result
    except Exception as error:
        raise InputError(
            f'{locate(place)}: the {role} "{_name_of(function)}" raised '
            f"{type(error).__name__}: {redact(str(error))}\nMend the function, or that row."
        ) from error
