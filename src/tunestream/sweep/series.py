"""The series of values that fit the metric's name. One is the metric, and the others may only repeat it."""

import math
import re
import shlex
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from decimal import Decimal

from tunestream.errors import InputError
from tunestream.wording import printable

HELD_OUT = r"val|valid|validation|validating|eval|evaluation|evaluating|dev|test|testing"
TRAINING = r"train|training"


UNCLEAR = "The metric is unclear. "
"""Errors come back from a worker as their text alone."""


def unclear(cause: str) -> InputError:
    return InputError(UNCLEAR + cause)


@dataclass
class Report:
    value: float
    others: dict[str, float]
    """The values reported with it, and the latest of each required one."""
    at: float = field(default_factory=time.monotonic)
    rounding: float = 0.0
    """How far the printed value may be from the true one."""

    @classmethod
    def printed(cls, number: str, others: dict[str, float]) -> "Report":
        if not math.isfinite(value := float(number)):
            return cls(value, others)
        half = 0.5001 * 10.0 ** min(int(Decimal(number).as_tuple().exponent), 300)
        return cls(value, others, rounding=half if half < 0.01 else min(half, 0.005 * abs(value)))

    def agrees(self, other: "Report") -> bool:
        """Whether one may be the other, rounded."""
        slack = max(self.rounding, other.rounding)
        return str(self.value) == str(other.value) or abs(self.value - other.value) <= slack


@dataclass
class Series:
    """The values from one form of line."""

    name: str
    words: tuple[str, ...]
    """Those before the name."""
    line: str
    is_record: bool = False
    """As "best loss: 0.3", which counts only where nothing else does."""
    is_aside: bool = False
    """Under a longer name, or second after the name. It is never the metric, but may have been meant."""
    is_mean: bool = False
    """Its values are those in brackets, as in "0.3 (0.4)"."""
    reports: list[Report] = field(default_factory=list)

    @property
    def is_held_out(self) -> bool:
        return _holds_out(" ".join([*self.words, self.name]))


def _holds_out(text: str) -> bool:
    return bool(re.search(rf"(?i)(?<![a-z])({HELD_OUT})(?![a-z])", text))


class Candidates:
    def __init__(self) -> None:
        self.series: dict[Hashable, Series] = {}
        """By the form of their lines."""

    @property
    def main(self) -> Series | None:
        """The longest; of equals, the one with the most digits, and then the latest."""
        return max(
            (series for series in reversed(self.series.values()) if not series.is_aside),
            key=lambda series: (not series.is_record, len(series.reports), -series.reports[-1].rounding),
            default=None,
        )

    def in_doubt(self, *, has_ended: bool) -> list[Series]:
        """The series among which the user must choose, if there is a choice."""
        if not (main := self.main):
            return []
        others = [s for s in self.series.values() if s is not main and s.is_record <= main.is_record]
        rivals = [series for series in others if _competes(series, main, has_ended)]
        is_training = re.fullmatch(f"(?i){TRAINING}", "".join(main.words[-1:])) and not _holds_out(main.name)
        return [main, *rivals] if rivals or (is_training and has_ended) else []


def _competes(series: Series, main: Series, has_ended: bool) -> bool:
    *earlier, last = series.reports[-2:]
    # The last value may be ahead of its twin in the main series.
    if earlier and not any(map(earlier[0].agrees, reversed(main.reports))):
        return True
    if not has_ended:
        return False
    is_preamble = not earlier and last.at < main.reports[0].at and len(main.reports) > 1
    if is_preamble and series.is_held_out <= main.is_held_out:
        return False
    ordered = sorted(main.reports, key=lambda report: report.value)
    return not any(map(last.agrees, (main.reports[-1], ordered[0], ordered[-1])))


def question(metric: str, candidates: list[Series]) -> str:
    several = len(candidates) > 1
    lines = [f"Several series fit {metric}:" if several else f"The only {metric} is that of training:"]
    for series in candidates[:8]:
        taken = {word for other in candidates if other is not series for word in other.words}
        own = [word for word in reversed(series.words) if word not in taken]
        word = next((w for w in own if re.fullmatch(f"(?i){HELD_OUT}|{TRAINING}", w)), own[0] if own else "")
        name = series.name if series.name != metric else f"{word} {metric}" if word else ""
        lines += [f"    {printable(series.line.strip())}"]
        lines += [f"        --metric {printable(shlex.quote(name))}" if name else "        needs --pattern"]
    advice = "Choose the score with the option below its line. --pattern takes a regular expression"
    return "\n".join([*lines, f"{advice} that finds only the score, as in '^epoch \\d+ loss: (\\S+)'."])
