"""The values in a command's output, and which of them are reports of the metric."""

import json
import math
import re
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import IntEnum

from tunestream.wording import flat

_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")
_BREAKS = re.compile(r"(\r*\n|[\r\b]+)")
_START = r"(?<![\w/@])(?<!\w[.-])"
_DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d++(?!,\d))(?:\.\d*)?|\.\d+"
"""Not 0,25, which may be one number or two."""
_NUMBER = rf"(?P<number>[-+]?(?:(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}})?|(?i:nan|inf(?:inity)?)\b))"
_WRAPPED = rf"""(?:[\w.]+\(\[*\s*|["']|\[(?=[^,\s]+\]))?{_NUMBER}"""
"""Also '0.3', [0.3], tensor(0.3) and np.float64(0.3)."""
_VALUE = rf"""["']?\s*+[:=]\s*+{_WRAPPED}"""
_RECORD = re.compile(r"\b(?:best|lowest|highest|min|max)\s+$", re.IGNORECASE)
_SUFFIX = re.compile(r"\.(?:ckpt|pth?|h5|hdf5|keras|safetensors)\b")
_PAIR = re.compile(rf"{_START}(?P<name>[^\W\d][\w./@-]{{0,80}}){_VALUE}")
_NOT_WORDS = re.compile(r"\d(?:[mu]?s)\b|[\W\d]")
_LONGEST_LINE = 1 << 20
_BAR = "\r"


@dataclass
class Report:
    value: float
    others: dict[str, float]
    """The values reported with it, and the latest of each required one."""
    at: float = field(default_factory=time.monotonic)


class _Kind(IntEnum):
    """Only the highest kind in a run's output counts: the others are remarks on its reports."""

    RECORD = 0  # best loss: 0.3
    LOOSE = 1  # loss 0.3, or a row of a table
    PLAIN = 2  # loss: 0.3


class _Name:
    def __init__(self, name: str) -> None:
        self._name = name
        between = r"""["']?(?:\s*+(?P<sign>[:=])|\s*+(?P<cell>[|│])|\s)\s*+"""
        self._pattern = re.compile(rf"{_START}{re.escape(name)}{between}{_WRAPPED}")

    def find(self, line: str) -> tuple[re.Match[str] | None, _Kind]:
        found: dict[_Kind, re.Match[str]] = {}
        for match in self._pattern.finditer(line) if self._name in line else ():
            # In "the loss 3 epochs ago", the number is no value.
            is_value = match["sign"] or match["cell"] or not match["number"].isdigit()
            if (is_value or line.startswith("%", match.end())) and not _SUFFIX.match(line, match.end()):
                is_record = _RECORD.search(line, max(0, match.start() - 12), match.start())
                kind = _Kind.RECORD if is_record else _Kind.PLAIN if match["sign"] else _Kind.LOOSE
                found.setdefault(kind, match)
        kind = max(found, default=_Kind.RECORD)
        return found.get(kind), kind


class Output:
    def __init__(self, metric: str, pattern: str | None = None, required: Sequence[str] = ()) -> None:
        self._metric, self._pattern = _Name(metric), re.compile(pattern) if pattern else None
        self._group = metric if self._pattern and metric in self._pattern.groupindex else 1
        self._names = {name: _Name(name) for name in required}
        self.reports: list[Report] = []
        self.required: dict[str, float] = {}
        self.seen: Counter[str] = Counter()
        """Every name that came with a number."""
        self.last_lines: deque[str] = deque(maxlen=200)
        self._unfinished, self._in_bar = ["", ""], [False, False]
        self._kind = _Kind.RECORD
        self._drawn: list[set[bool]] = [set(), set()]
        """Whether the drawings of a bar had the metric, since the stream's last ordinary line."""
        self._latest, self._forms = "", set[str]()
        """The last report's number as printed, and the forms of line that have given it."""

    def feed(self, stream: int, text: str) -> None:
        *parts, rest = _BREAKS.split(self._unfinished[stream] + text)
        if parts and not rest and parts[-1].endswith("\r"):  # A line feed may follow.
            rest = parts[-2] + parts[-1]
            del parts[-2:]
        for piece, end in zip(parts[::2], parts[1::2], strict=True):
            ends_line = end.endswith("\n")
            self._read(stream, piece, is_bar=self._in_bar[stream] or not ends_line, is_last=ends_line)
            if ends_line and (line := _ESCAPES.sub("", piece).rstrip()):
                self.last_lines.append(line[:500])
            # A bar is wiped with spaces to make room for an ordinary line.
            self._in_bar[stream] = not ends_line and not piece.isspace()
        self._unfinished[stream] = rest[-_LONGEST_LINE:]

    def settle(self) -> None:
        """While the command is quiet. A bar's latest drawing is followed by no break until its next."""
        for stream, text in enumerate(self._unfinished):
            if self._in_bar[stream] or text.endswith("\r"):
                self._read(stream, text, is_bar=True)

    def close(self) -> None:
        for stream in (0, 1):
            self.feed(stream, "\n")

    def _read(self, stream: int, line: str, *, is_bar: bool, is_last: bool = False) -> None:
        line = _unnested(_ESCAPES.sub("", line))
        values = {match["name"]: _number(match["number"]) for match in _PAIR.finditer(line)}
        for name, finder in self._names.items():
            if (match := finder.find(line)[0]) is not None:
                values[name] = _number(match["number"])
        match, kind = (self._pattern.search(line), _Kind.PLAIN) if self._pattern else self._metric.find(line)
        if match and self._pattern:
            numbers = {name: _number_in(text) for name, text in match.groupdict().items()}
            values |= {name: _number(text) for name, text in numbers.items() if text}
        if len(self.seen) < 10_000:
            self.seen.update(values.keys())
        self.required |= {name: values[name] for name in self._names if name in values}
        if is_last and (not is_bar or (match and self._drawn[stream] == {False})):
            # Keras adds the metric as it closes each epoch's bar, so that is new even if it is equal.
            is_bar, self._drawn[stream] = False, set()
        elif line.strip():
            self._drawn[stream].add(bool(match))
        if match and (number := _number_in(match[self._group if self._pattern else "number"])):
            form = _BAR if is_bar else str(stream) + _NOT_WORDS.sub("", line[: match.start()])
            self._report(number, form, kind, self.required | values)

    def _report(self, number: str, form: str, kind: _Kind, others: dict[str, float]) -> None:
        if kind < self._kind or (kind < _Kind.PLAIN and math.isinf(_number(number)) and not self.reports):
            return
        # "Final loss: 0.3" only repeats the last of several "loss 0.3".
        if kind > self._kind and not (len(self.reports) > 1 and _agree(number, self._latest)):
            self._kind = kind
            self.reports.clear()
        # A bar repeats its value with each drawing, and a script may both print and log it.
        if self.reports and _agree(number, self._latest) and (form == _BAR or form not in self._forms):
            self._forms.add(form)
            if _precision(number) < _precision(self._latest):
                self._latest, self.reports[-1].value = number, _number(number)
        else:
            self._latest, self._forms = number, {form}
            self.reports.append(Report(_number(number), others))


def _unnested(line: str) -> str:
    """In a line of JSON, {"val": {"loss": 0.3}} gives val.loss."""
    if line.startswith('{"') and line.count("{") > 1:
        with suppress(ValueError, RecursionError):
            return json.dumps(flat(json.loads(line)), ensure_ascii=False)
    return line


def _number_in(text: str | None) -> str | None:
    match = re.search(_NUMBER, text or "")
    return match[0].replace(",", "") if match else None


def _number(text: str) -> float:
    return float(text.replace(",", ""))


def _precision(number: str) -> int:
    """The power of ten of its last digit."""
    exponent = Decimal(number).as_tuple().exponent if math.isfinite(float(number)) else 0
    return min(int(exponent), 300)


def _agree(one: str, other: str) -> bool:
    """Whether one may be the other, rounded."""
    coarser, finer = sorted((_precision(one), _precision(other)), reverse=True)
    significant = min(len(text.lstrip("-+0.").replace(".", "")) for text in (one, other))
    slack = 0.5001 * 10.0**coarser if coarser > finer and significant > 2 else 0
    return one == other or abs(float(one) - float(other)) <= slack
