"""One source of rows, as a study file or `stream()` gives it."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from tunestream.config.functions import Function
from tunestream.config.section import Section
from tunestream.errors import InputError
from tunestream.urls import redact

_TEXT_KEYS = (
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "text",
    "text_pair",
    "label",
    "system",
    "conversation",
)


class Source(Section):
    path: str | None = Field(default=None, min_length=1)
    """A file, glob, folder, URL or Hub dataset id."""
    generator: Function | None = None
    """module:function that yields rows, in place of a path."""
    dataset: SkipJsonSchema[Any] = Field(default=None, exclude=True, repr=False)
    """In Python, a `datasets` object in place of a path."""
    name: str = ""
    """What results call it. Default: from the path."""
    weight: float | None = Field(default=None, ge=0)
    """Its share of tokens; with `mixture: true`, the prior."""
    load: dict[str, Any] = Field(default_factory=dict)
    """Passed on to datasets.load_dataset."""
    prompt: str | None = None
    """A template such as "{question}"."""
    completion: str | None = None
    """A template for the trained answer."""
    chosen: str | None = None
    """For dpo, a template for the better answer."""
    rejected: str | None = None
    """For dpo, a template for the worse answer; for a query, its negatives."""
    text: str | None = None
    """A template for plain text, all of it trained; or a text to label, or a query."""
    text_pair: str | None = None
    """A template for the second text of a pair, or for a query's passage."""
    label: str | None = None
    """A template for the class, the labels, the score or the tags."""
    system: str | None = None
    """A system prompt for every row that has none."""
    conversation: str | None = None
    """With one row for each message, the column that joins them."""
    group: str | None = None
    """A column or template: rows that agree in it land in the same split."""
    filter: Function | None = None
    """module:function that takes a row and says whether to keep it."""
    transform: Function | None = None
    """module:function that takes a row and returns a row."""
    strict: bool = False
    """Make a bad row an error."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        values = dict(value) if isinstance(value, Mapping) and not _is_dataset(value) else {"path": value}
        path = values.get("path")
        if isinstance(path, os.PathLike):
            values["path"] = os.fspath(path)
        elif _is_dataset(path):
            values["dataset"] = values.pop("path")
        elif callable(path):
            values["generator"] = values.pop("path")
        return values

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.generator, self.dataset)) != 1:
            raise ValueError('a source needs either "path" or "generator", and only one of them.')
        return self


class RowSource(Source):
    """A source whose rows are given as they are, with no tokenizer."""

    batched: bool = False
    """Whether `transform` takes and returns a dict of columns."""
    augment: Function | None = None
    """Takes a row and returns a row, each time that it is drawn."""
    strict: bool = True

    @model_validator(mode="after")
    def _has_no_template(self) -> Self:
        for key in _TEXT_KEYS:
            if getattr(self, key) is not None:
                raise ValueError(f'"{key}" needs a tokenizer. Give one, or build the column in a transform.')
        return self


def _is_dataset(value: object) -> bool:
    """An object of `datasets` or pandas, or a generator that is already running."""
    from_datasets = any(kind.__module__.startswith(("datasets.", "pandas")) for kind in type(value).__mro__)
    return from_datasets or hasattr(value, "__next__")


def parse_sources(values: Any, kind: type[Source] = Source) -> list[Source]:
    """One source or several, each in any accepted form, with a name of its own."""
    values = values if isinstance(values, list | tuple) else [values]
    origins = ("path", "generator", "dataset")
    if any(type(value) in (list, dict) and not any(key in value for key in origins) for value in values):
        raise InputError(
            'A source has no "path". Here a dict is a source, not a row, and a list is of sources.\n'
            "Give rows that are in memory as datasets.Dataset.from_list(rows), or as a DataFrame."
        )
    return name_sources([value if isinstance(value, kind) else kind.parse(value) for value in values])


def name_sources(sources: Sequence[Source]) -> list[Source]:
    given = Counter(source.name for source in sources if source.name)
    if repeated := [name for name, count in given.items() if count > 1]:
        raise InputError(f'Two sources are called "{repeated[0]}". Give each its own name.')
    candidates = [[source.name] if source.name else _candidate_names(source) for source in sources]
    uses = Counter(name for names in candidates for name in set(names))
    taken, named = set(given), []
    for number, (source, names) in enumerate(zip(sources, candidates, strict=True), 1):
        name = source.name or next((name for name in names if uses[name] == 1), f"{names[0]}-{number}")
        while not source.name and name in taken:
            name += "'"
        taken.add(name)
        named.append(source.model_copy(update={"name": name}))
    return named


def _candidate_names(source: Source) -> list[str]:
    """From the shortest to the most telling: train, gsm8k/train, train.jsonl."""
    if isinstance(source.generator, str):
        return [source.generator.rpartition(":")[2]]
    if source.path is None:
        return [getattr(source.generator, "__name__", "dataset").strip("<>")]
    path = PurePosixPath(redact(source.path).replace("\\", "/"))
    while "*" in path.name and path.parent.name:
        path = path.parent
    stem = re.sub(r"(\.[A-Za-z]\w{0,7})?(\.(gz|bz2|xz|zst|zip))?$", "", path.name) or path.name or "data"
    return [stem, f"{path.parent.name}/{stem}".lstrip("/"), path.name or stem]
