"""A source's `filter` and `transform`."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress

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
        for role, function in (("filter", self.filter), ("transform", self.transform)):
            if function is None or row is None or isinstance(row, BadRow):
                continue
            named = f'the {role} "{getattr(function, "__name__", type(function).__name__)}"'
            try:
                row = function(row) if role == "transform" else row if function(row) else None
            except Exception as error:
                what = f"{type(error).__name__}: {redact(str(error))}"
                raise InputError(f"{locate(place)}: {named} raised {what}\nMend it, or that row.") from error
            if role == "transform" and not isinstance(row, Mapping):
                fix = "It must return the row as a dict. To drop rows, use a filter."
                raise InputError(f"{locate(place)}: {named} returned {row!r:.60}. {fix}")
        return row
