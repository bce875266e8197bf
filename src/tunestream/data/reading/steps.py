"""A source's `filter` and `transform`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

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
        where = partial(locate, place)
        if row is None or isinstance(row, BadRow):
            return row
        if self.filter is not None and not called("filter", self.filter, row, where):
            return None
        return row if self.transform is None else cast(Row, called("transform", self.transform, row, where))


def called(role: str, function: Callable[..., Any], row: Any, where: Callable[[], str], **more: Any) -> Any:
    """What one of a source's functions returns. Its faults become errors that name the row."""
    named = f'the {role} "{getattr(function, "__name__", type(function).__name__)}"'
    try:
        result = function(row, **more)
        result = bool(result) if role == "filter" else result
    except Exception as error:
        what = f"{type(error).__name__}: {redact(str(error))}"
        raise InputError(f"{where()}: {named} raised {what}\nMend it, or that row.") from error
    if role != "filter" and not isinstance(result, Mapping):
        fix = "It must return the row as a dict. To drop rows, use a filter."
        raise InputError(f"{where()}: {named} returned {result!r:.60}. {fix}")
    return result
