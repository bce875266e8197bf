"""Budgets and lengths, as people write them."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from tunestream.errors import InputError

_AMOUNT = re.compile(r"\s*(\d[\d_]*(?:,\d{3})*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(.*?)\s*", re.IGNORECASE)
_TOKENS = re.compile(r"([kmb]?)\s*tokens?")
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_UNITS = {
    **dict.fromkeys(("x", "×", "run", "runs"), (1, "runs")),
    **dict.fromkeys(("epoch", "epochs"), (1, "epochs")),
    **dict.fromkeys(("s", "sec", "second", "seconds"), (1, "seconds")),
    **dict.fromkeys(("m", "min", "minute", "minutes"), (60, "seconds")),
    **dict.fromkeys(("h", "hour", "hours"), (3600, "seconds")),
    **dict.fromkeys(("d", "day", "days"), (86400, "seconds")),
}


def _split(text: object) -> tuple[float, str]:
    """A positive number and its unit as typed; (0, "") where there is no such thing."""
    match = _AMOUNT.fullmatch(text) if isinstance(text, str) else None
    amount = float(re.sub("[_,]", "", match[1])) if match else 0.0
    return (amount, match[2]) if match and 0 < amount < math.inf else (0.0, "")


def _measure(text: object) -> tuple[float, str]:
    """The amount in runs, epochs, seconds or tokens, and which of them. The amount is 0 for anything else."""
    amount, unit = _split(text)
    if match := _TOKENS.fullmatch(unit.lower()):
        return round(amount * _SCALES[match[1]]), "tokens"
    # "50M" is far more likely tokens with the word left off than fifty minutes.
    scale, name = _UNITS.get(unit if unit == "M" else unit.lower(), (0, ""))
    return amount * scale, name


@dataclass(frozen=True)
class _Amount:
    amount: float
    unit: str
    _units: ClassVar[tuple[str, ...]]
    _examples: ClassVar[str]

    @classmethod
    def parse(cls, text: object) -> Self:
        if isinstance(text, cls):
            return text
        amount, unit = _measure(text)
        if not amount or unit not in cls._units:
            raise InputError(f"{text!r} is no {cls.__name__.lower()}. Give {cls._examples}.")
        return cls(amount, unit)

    def __str__(self) -> str:
        if self.unit == "tokens":
            suffix = next((suffix for suffix in "Mk" if self.amount % _SCALES[suffix.lower()] == 0), "")
            return f"{self.amount / _SCALES[suffix.lower()]:.0f}{suffix} tokens"
        suffix = {"runs": "x", "seconds": "s", "epochs": " epoch" + "s" * (self.amount != 1)}[self.unit]
        return f"{self.amount:.12g}{suffix}"


class Budget(_Amount):
    """What a study may spend: full runs, seconds or input tokens."""

    _units = ("runs", "seconds", "tokens")
    _examples = 'full runs ("10x"), a time ("90s", "30m", "2h") or tokens ("50M tokens")'


class Length(_Amount):
    """How long one full run is."""

    _units = ("epochs", "tokens")
    _examples = 'epochs ("2 epochs") or tokens ("500k tokens")'

    @classmethod
    def of(cls, tokens: int, epoch_tokens: int | None, least: int | None = None) -> "Length":
        """`tokens` as a length: in epochs if possible, rounded down as far as `least` allows."""
        for digits in range(1, 13) if epoch_tokens else ():
            length = cls(float(f"{tokens / (epoch_tokens or 1):.{digits}g}"), "epochs")
            if (least or tokens) <= length.tokens(epoch_tokens or 1) <= tokens:
                return length
        return cls(tokens, "tokens")

    def tokens(self, epoch_tokens: int) -> int:
        return max(1, round(self.amount * (epoch_tokens if self.unit == "epochs" else 1)))


def parse_bytes(text: object) -> int:
    """A size on disk, such as "500MB" or "2 GiB"; a bare integer counts bytes."""
    if isinstance(text, int) and not isinstance(text, bool) and text > 0:
        return text
    amount, unit = _split(text)
    sizes: TypeAdapter[int] = TypeAdapter(Annotated[ByteSize, Field(gt=0)])
    try:
        return int(sizes.validate_python(f"{amount:f}{unit.lower().removesuffix('b')}b"))
    except ValidationError:
        raise InputError(f'{text!r} is no size. Write it like "500MB" or "20GB".') from None


def parse_timeout(value: object) -> float:
    """In seconds."""
    amount, unit = _measure(f"{value}s" if str(value).strip()[-1:].isdigit() else value)
    if amount and unit == "seconds":
        return amount
    raise InputError(f'timeout: got {value!r}. Give a positive time, such as "90s", "10m" or "2h".')
