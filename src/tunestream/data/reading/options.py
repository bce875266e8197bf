"""What a source says about how its files are to be read."""

import codecs
import re
from dataclasses import dataclass
from typing import Any, Self

from tunestream.config.source import Source
from tunestream.data.columns import is_known_column
from tunestream.errors import InputError, suggest

FINDING_KEYS = {"split", "storage_options", "token", "streaming", "data_files", "data_dir"}
FORMAT_KEYS = {"format", "encoding", "sep", "header", "column_names", "field", "sheet"}
_FORMATS = ("jsonl", "json", "csv", "tsv", "text")
_ALIASES = {"delimiter": "sep", "names": "column_names"}
"""Passed on to `datasets`, they would bring its type inference with them."""


@dataclass(frozen=True)
class Options:
    passage_bytes: int
    wanted: frozenset[str]
    """The columns that the source's templates and keys name, in lower case."""
    format: str | None
    encoding: str | None
    separator: str | None
    header: int | bool | None
    """The header's row counted from 0, False for no header, or None to find out."""
    names: tuple[str, ...]
    field: str | None
    sheet: str | None
    split: str | None

    @classmethod
    def of(cls, source: Source, passage_bytes: int) -> Self:
        load = source.load
        templates = (source.prompt, source.completion, source.chosen, source.rejected, source.text)
        fields = " ".join(filter(None, (*templates, source.label, source.system, source.group)))
        wanted = {*re.findall(r"\{([^{}.\[]+)", fields), source.conversation, source.group}
        for alias in load.keys() & _ALIASES:
            raise InputError(f"{source.name}: load.{alias} is no option. Write load.{_ALIASES[alias]}.")
        if (format := load.get("format")) not in (None, *_FORMATS):
            raise InputError(f"{source.name}: load.format is {format!r}. {suggest(str(format), _FORMATS)}")
        names = load.get("column_names") or ()
        if not isinstance(names, list | tuple):
            raise InputError(f"{source.name}: load.column_names is {names!r}. Give a list of names.")
        return cls(
            passage_bytes=passage_bytes,
            wanted=frozenset(name.strip().lower() for name in wanted if name),
            format=format,
            encoding=_encoding(load.get("encoding"), source.name),
            separator=_separator(load.get("sep"), source.name),
            header=_header(load.get("header", False if names else "infer"), source.name),
            names=tuple(map(str, names)),
            field=_text(load.get("field")),
            sheet=_text(load.get("sheet")),
            split=_text(load.get("split")),
        )

    def knows(self, column: str) -> bool:
        """Whether a cell or key is a name that a column is expected to have."""
        return column.strip().lower() in self.wanted or is_known_column(column.strip())


def _text(value: Any) -> str | None:
    return None if value is None else str(value)


def _encoding(value: Any, source: str) -> str | None:
    try:
        return None if value is None else codecs.lookup("".encode(value).decode() + value).name
    except (LookupError, TypeError):
        raise InputError(f"{source}: load.encoding is {value!r}. Name one such as utf-8 or cp1250.") from None


def _separator(value: Any, source: str) -> str | None:
    value = "\t" if value == r"\t" else value
    if value is None or (isinstance(value, str) and re.fullmatch(r'[^"\r\n\x80-\U0010ffff]', value)):
        return value
    raise InputError(f'{source}: load.sep is {value!r}. Give one ASCII character, such as ";".')


def _header(value: Any, source: str) -> int | bool | None:
    if value == "infer":
        return None
    if value is None or value is False:
        return False
    if isinstance(value, int) and value >= 0:
        return 0 if value is True else value
    raise InputError(f"{source}: load.header is {value!r}. Give the header's row counted from 0, or false.")
