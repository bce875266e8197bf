"""Budgets and lengths, as people write them."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ByteSize, Field, TypeAdapter, ValidationError

from tunestream.errors import InputError

_AMOUNT = re.compile(r"\s*(\d[\d_]*(?:,\d{3})*\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(.*?)\s*", re.IGNORECASE)
_TOKENS = re.compile(r"([kmb]?)\s*tokens?")
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}
_SECONDS = {
    **dict.fromkeys(("s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def _split(text: object) -> tuple[float, str]:
    """A positive number and its unit as typed; (0, "") where there is no such thing."""
    match = _AMOUNT.fullmatch(text) if isinstance(text, str) else None
    amount = float(re.sub("[_,]", "", match[1])) if match else 0.0
    return (amount, match[2]) if match and 0 < amount < math.inf else (0.0, "")


def _tokens(amount: float, unit: str) -> int:
    match = _TOKENS.fullmatch(unit.lower())
    return round(amount * _SCALES[match[1]]) if match else 0


def _spell_tokens(amount: float) -> str:
    for suffix, scale in (("M", 10**6), ("k", 10**3)):
        if amount % scale == 0:
            return f"{amount // scale:.0f}{suffix} tokens"
    return f"{amount:.0f} tokens"


@dataclass(frozen=True)
class Budget:
    """What a study may spend: full runs, seconds or input tokens."""

    amount: float
    unit: Literal["runs", "seconds", "tokens"]

    @classmethod
    def parse(cls, text: object) -> "Budget":
        if isinstance(text, cls):
            return text
        amount, unit = _split(text)
        if unit.lower() in ("x", "×", "run", "runs"):
            return cls(amount, "runs")
        if tokens := _tokens(amount, unit):
            return cls(tokens, "tokens")
        # "50M" is far more likely tokens with the word left off than fifty minutes.
        if unit != "M" and unit.lower() in _SECONDS:
            return cls(amount * _SECONDS[unit.lower()], "seconds")
        raise InputError(
            f'{text!r} is no budget. Give full runs ("10x"), a time ("90s", "30m", "2h") '
            'or tokens ("50M tokens").'
        )

    def __str__(self) -> str:
        if self.unit == "tokens":
            return _spell_tokens(self.amount)
        return f"{self.amount:.12g}{'x' if self.unit == 'runs' else 's'}"


@dataclass(frozen=True)
class Length:
    """How long one full run is."""

    amount: float
    unit: Literal["epochs", "tokens"]

    @classmethod
    def parse(cls, text: object) -> "Length":
        if isinstance(text, cls):
            return text
        amount, unit = _split(text)
        if unit.lower() in ("epoch", "epochs"):
            return cls(amount, "epochs")
        if tokens := _tokens(amount, unit):
            return cls(tokens, "tokens")
        raise InputError(f'{text!r} is no length. Give epochs ("2 epochs") or tokens ("500k tokens").')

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

    def __str__(self) -> str:
        if self.unit == "tokens":
            return _spell_tokens(self.amount)
        return f"{self.amount:.12g} epoch{'' if self.amount == 1 else 's'}"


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
    with suppress(InputError, ValueError):
        limit = Budget.parse(f"{value}s" if str(value).strip()[-1:].isdigit() else value)
        if limit.unit == "seconds":
            return limit.amount
    raise InputError(f'timeout: got {value!r}. Give a positive time, such as "90s", "10m" or "2h".')
