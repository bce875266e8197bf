"""What the data layer needs to know of an example, whatever it holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from typing_extensions import TypeVar
from xxhash import xxh3_64_intdigest


class Example(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def group(self) -> int:
        """A 64-bit hash that decides its split."""

    @property
    def label(self) -> str | None:
        """Its class, if it has one. Each class gives its share of the holdout."""

    @property
    def digest(self) -> int:
        """A hash of what the model is given."""

    def __len__(self) -> int:
        """Its cost, which shares, lengths, budgets and micro-batches count. For text it is the tokens."""


E = TypeVar("E", bound=Example, default=Any)


def identity(example: Example) -> tuple[str, int, str | None]:
    """The same for all copies of a row in one source."""
    return example.source, example.digest, example.label


@dataclass(frozen=True, slots=True)
class RowExample:
    """What a `RowEncoder` made of a row."""

    source: str
    group: int
    cost: int
    values: Mapping[str, Any]
    label: str | None = None

    @property
    def digest(self) -> int:
        """An encoder gives its own if it keeps more than the model is given, such as a file's name."""
        return self.values.get("digest") or xxh3_64_intdigest(ascii(self.values).encode())

    def __len__(self) -> int:
        return self.cost
