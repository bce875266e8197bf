"""What a source says about how its files are to be read."""

import codecs
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from tunestream.config.source import Source
from tunestream.data.columns import is_known_column
from tunestream.errors import InputError

FINDING_KEYS = {"split", "storage_options", "token", "streaming", "data_files", "data_dir"}
FORMAT_KEYS = {"format", "encoding", "sep", "header", "column_names", "field", "sheet"}


def _codec(name: Any) -> str | None:
    with suppress(LookupError, TypeError):
        "".encode(name)  # This also refuses a codec such as base64, which is none of text.
        return codecs.lookup(name).name
    return None


_CHECKS: dict[str, tuple[Callable[[Any], object], str]] = {
    "format": (
        lambda value: value in ("jsonl", "json", "csv", "tsv", "conll", "text"),
        "Give jsonl, json, csv, tsv, conll or text",
    ),
    "encoding": (_codec, "Name one such as utf-8 or cp1250"),
    "sep": (
        lambda value: re.fullmatch(r'\\t|[^"\r\n\x80-\U0010ffff]', str(value)),
        "Give one ASCII character",
    ),
    "header": (
        lambda value: re.fullmatch(r"infer|True|False|\d+", str(value)),
        "Give its row from 0, or false",
    ),
    "column_names": (lambda value: isinstance(value, list | tuple), "Give a list of names"),
    # Passed on to `datasets`, these would bring its type inference with them.
    "delimiter": (lambda _: False, "Write load.sep"),
    "names": (lambda _: False, "Write load.column_names"),
}


@dataclass(frozen=True)
class Options:
    passage_bytes: int
    wanted: frozenset[str]
    """The columns that the source's templates and keys name, in lower case."""
    header: int | bool | None
    """The header's row counted from 0, False for no header, or None to find out."""
    names: tuple[str, ...]
    encoding: str | None
    keeps_blank: bool = False
    """Whether a table's row of empty cells is a row."""
    format: str | None = None
    sep: str | None = None
    field: str | None = None
    sheet: str | None = None
    split: str | None = None

    @classmethod
    def of(cls, source: Source, passage_bytes: int, keeps_blank: bool = False) -> Self:
        load = {key: value for key, value in source.load.items() if value is not None}
        for key, (is_valid, fix) in _CHECKS.items():
            if key in load and not is_valid(load[key]):
                raise InputError(f"{source.name}: load.{key} is {load[key]!r}. {fix}.")
        templates = (source.prompt, source.completion, source.chosen, source.rejected, source.text)
        fields = " ".join(filter(None, (*templates, source.label, source.system, source.group)))
        wanted = {*re.findall(r"\{([^{}.\[]+)", fields), source.conversation, source.group}
        names = tuple(map(str, load.get("column_names", ())))
        header = str(source.load.get("header", False if names else "infer"))
        texts = {key: str(load[key]) for key in load.keys() & {"format", "sep", "field", "sheet", "split"}}
        return cls(
            passage_bytes,
            frozenset(name.strip().lower() for name in wanted if name),
            int(header) if header.isdigit() else {"infer": None, "True": 0}.get(header, False),
            names,
            _codec(load["encoding"]) if "encoding" in load else None,
            keeps_blank,
            **texts | ({"sep": "\t"} if texts.get("sep") == r"\t" else {}),
        )

    def knows(self, column: str) -> bool:
        """Whether a cell or key is a name that a column is expected to have."""
        return column.strip().lower() in self.wanted or is_known_column(column.strip())
