"""The series of values that fit a name. One is the right one, and the others may only repeat it."""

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
_MOST_SERIES = 100


class UnclearMetricError(InputError):
    """The scores so far may come from the wrong values, so the study drops them."""


@dataclass
class Report:
    value: float
    others: dict[str, float]
    """The values reported with it, and the latest of each required one."""
    at: float = field(default_factory=time.monotonic)
    rounding: float = 0.0
    """How far the printed value may be from the true one."""
    before: str = ""
    """The text before it on its line."""

    @classmethod
    def printed(cls, number: str, others: dict[str, float], before: str = "") -> "Report":
        value, rounding = float(number := number.replace(",", "")), 0.0
        if math.isfinite(value):
            half = 0.5001 * 10.0 ** min(int(Decimal(number).as_tuple().exponent), 300)
            rounding = half if half < 0.01 else min(half, 0.005 * abs(value))
        return cls(value, others, rounding=rounding, before=before)

    def agrees(self, other: "Report") -> bool:
        """Whether one may be the other, rounded."""
        slack = max(self.rounding, other.rounding)
        return str(self.value) == str(other.value) or abs(self.value - other.value) <= slack


@dataclass
class Series:
    """The values from one form of line, or from one folder of event files."""

    name: str
    words: tuple[str, ...]
    """The words before the name."""
    line: str
    is_best_so_far: bool = False
    """A line such as "best loss: 0.3", which counts only where nothing else does."""
    is_near_miss: bool = False
    """It has a longer name, or is a second number after the name. It never counts, but may be meant."""
    is_mean: bool = False
    """Its values are the running means in brackets, as in "0.3 (0.4)"."""
    reports: list[Report] = field(default_factory=list)

    @property
    def is_held_out(self) -> bool:
        return _is_held_out(" ".join([*self.words, self.name]))

    @property
    def is_per_batch(self) -> bool:
        """Whether its last two lines count batches, as "batch 7" and "Test: [7/50]" do."""
        counter = rf"(?i)\b(?:batch(?:_idx)?\W{{1,3}}(\d+)|(?:{HELD_OUT})\b[^a-z]*?(\d+) */ *\d)"
        found = [match for report in self.reports[-2:] if (match := re.search(counter, report.before))]
        if len(found) < 2 or self.is_mean or re.search(r"(?i)avg|average|mean", found[1].string):
            return False
        first, last = (int(match[1] or match[2]) for match in found)
        # In "batch 500 val_loss: 0.3", a whole evaluation follows every 500 batches.
        return last - first == 1 or (last != first and not _is_held_out(found[1].string[found[1].end() :]))


def _is_held_out(text: str) -> bool:
    return bool(re.search(rf"(?i)(?<![a-z])({HELD_OUT})(?![a-z])", text))


class Candidates:
    """The series that fit `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.series: dict[Hashable, Series] = {}
        """By the form of their lines."""
        self._latest: Report | None = None

    @property
    def main(self) -> Series | None:
        """The longest series. Ties go to the one with the most digits, and then to the latest."""
        return max(
            (series for series in reversed(self.series.values()) if not series.is_near_miss),
            key=lambda series: (not series.is_best_so_far, len(series.reports), -series.reports[-1].rounding),
            default=None,
        )

    @property
    def reports(self) -> list[Report]:
        return main.reports if (main := self.main) else []

    def add(self, form: Hashable, new: Series, report: Report, *, is_bar: bool = False) -> None:
        """Append to the series of this form, which is `new` if there is none yet."""
        is_full = form not in self.series and len(self.series) >= _MOST_SERIES
        if is_full or (new.is_best_so_far and math.isinf(report.value)):
            return
        series = self.series.setdefault(form, new)
        # A bar repeats its value each time that it is drawn.
        if not (is_bar and series.reports and str(series.reports[-1].value) == str(report.value)):
            series.reports.append(report)
            self._latest = self._latest if series.is_best_so_far or series.is_near_miss else report

    def close(self) -> None:
        """A closing line that repeats the best value counts: the command went back to that checkpoint."""
        last, reports = self._latest, self.reports
        is_alone = any(series.reports == [last] for series in self.series.values())
        if last and is_alone and not last.agrees(reports[-1]) and not self.question("", has_ended=True):
            reports.append(last)

    def question(self, option: str, *, has_ended: bool) -> str:
        """What to ask if the series is unclear, or else "". `option` is the flag that takes the name."""
        if not (main := self.main):
            return ""
        others = (
            s for s in self.series.values() if s is not main and s.is_best_so_far <= main.is_best_so_far
        )
        listed = [main, *(series for series in others if _competes(series, main, has_ended))]
        is_training = re.fullmatch(f"(?i){TRAINING}", "".join(main.words[-1:]))
        if len(listed) > 1:
            lines = [f"Several series fit {self.name}:"]
        elif has_ended and is_training and not _is_held_out(main.name):
            lines = [f"The only {self.name} is that of training:"]
        else:
            return ""
        for series in listed[:8]:
            name = series.name if series.name != self.name else _qualified_name(series, listed)
            way = (
                f"{option} {shlex.quote(name)}{'=...' * (option == '--direction')}"
                if name
                else "needs --pattern"
            )
            lines += [f"    {printable(series.line.strip())}", f"        {printable(way)}"]
        group = "" if option == "--metric" else "?P<NAME>"
        advice = "Choose one with the option below its line. --pattern takes a regular expression"
        return "\n".join([*lines, f"{advice} that finds only it, as in '^epoch \\d+ loss: ({group}\\S+)'."])


def _competes(series: Series, main: Series, has_ended: bool) -> bool:
    """Whether it does more than repeat values of the main series."""
    *earlier, last = series.reports[-2:]
    # The main series may not have the last value yet.
    if earlier and not any(map(earlier[0].agrees, reversed(main.reports))):
        return True
    if not has_ended:
        return False
    is_preamble = not earlier and last.at < main.reports[0].at and len(main.reports) > 1
    if is_preamble and series.is_held_out <= main.is_held_out:
        return False
    ordered = sorted(main.reports, key=lambda report: report.value)
    return not any(map(last.agrees, (main.reports[-1], ordered[0], ordered[-1])))


def _qualified_name(series: Series, listed: list[Series]) -> str:
    """Its name after a word that the other series lack, or "" if it has no such word."""
    taken = {word for other in listed if other is not series for word in other.words}
    own = [word for word in reversed(series.words) if word not in taken]
    splits = [word for word in own if re.fullmatch(f"(?i){HELD_OUT}|{TRAINING}", word)]
    return f"{(splits or own)[0]} {series.name}" if own else ""
