"""The values in a command's output, and which of them are reports of the metric."""

import json
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from tunestream.sweep.series import HELD_OUT, TRAINING, Candidates, Report, Series
from tunestream.sweep.tables import Tables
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
_RECORD = re.compile(r"\b(?:best|lowest|highest|min|max)\s+(?:[a-z]+\s+)?$", re.IGNORECASE)
_SECOND = re.compile(r"%? *(?:\( *(?P<mean>(?i:avg|mean)[.:= ]*)?|[|│] *)(?P<number>-?\d+\.\d+)%? *[)|│]")
"""After a value, a number in brackets or in the next cell."""
_SUFFIX = re.compile(r"\.(?:ckpt|pth?|h5|hdf5|keras|safetensors)\b")
_PAIR = re.compile(rf"{_START}(?P<name>[^\W\d][\w./@-]{{0,80}}){_VALUE}")
_VARYING = re.compile(
    r"(?<![Tt]op)(?<![Tt]op-)[\d?][\d.]*[a-zA-Zµ/]*|\b(?:days?|[AP]M|nan|inf|Mon|Tue|Wed|Thu|Fri|Sat|Sun"
    r"|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)\b"
)
"""Numbers with their units, and dates."""
_SPLIT = re.compile(rf"\b(?:{HELD_OUT}|{TRAINING})\b", re.IGNORECASE)
_OTHER_SPLIT = re.compile(rf"\b(?:{TRAINING})\b|{_SPLIT.pattern} *$", re.IGNORECASE)
_HEADING = re.compile(rf"\W*({_SPLIT.pattern})(?: [a-z]+)?\W*", re.IGNORECASE)
_BEHIND_A_BAR = re.compile(r"\d \[[\d:]+<[^\]]*\] *(?=\S)")
_LONGEST_LINE = 1 << 20
_MOST_SERIES = 100


def _finder(name: str) -> re.Pattern[str]:
    between = r"""["']?(?:\s*+(?P<sign>[:=])|\s*+(?P<cell>[|│])|\s)\s*+"""
    return re.compile(rf"{_START}(?P<name>{name}){between}{_WRAPPED}")


def _values(finder: re.Pattern[str], line: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each match, after the text that lies between it and the one before."""
    start = 0
    for match in finder.finditer(line):
        # In "the loss 3 epochs ago", the number is no value.
        is_value = match["sign"] or match["cell"] or not match["number"].isdigit()
        if (is_value or line.startswith("%", match.end())) and not _SUFFIX.match(line, match.end()):
            yield line[start : match.start()], match
            start = match.end()


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+(?:-\d)?", _VARYING.sub(" ", text[-500:])))


class Output:
    """`hide` takes the credentials out of a line."""

    def __init__(
        self,
        metric: str,
        pattern: str | None = None,
        required: Sequence[str] = (),
        hide: Callable[[str], str] = str,
    ) -> None:
        self._metric, self._hide = metric, hide
        self._pattern = re.compile(pattern) if pattern else None
        self._group = metric if self._pattern and metric in self._pattern.groupindex else 1
        *self._qualifiers, self._last_word = metric.split() or [metric]
        whole = re.escape(metric)
        self._whole, self._last = _finder(whole), _finder(re.escape(self._last_word))
        self._held_out = _finder(
            rf"(?i:(?:{HELD_OUT})(?:[_/.-]| (?!(?-i:{whole}))){whole}|{whole}[_/.-](?:{HELD_OUT}))"
        )
        self._names = {name: _finder(re.escape(name)) for name in required}
        self._tables = Tables(self._last_word)
        self.candidates = Candidates()
        self.required: dict[str, float] = {}
        self.seen: Counter[str] = Counter()
        """Every name that came with a number."""
        self.last_lines: deque[str] = deque(maxlen=200)
        self._unfinished, self._in_bar = ["", ""], [False, False]
        self._headings = ["", ""]
        """The stream's latest line such as "Validation:"."""
        self._drawn: list[set[bool]] = [set(), set()]
        """Whether the drawings of a bar had the metric, since the stream's last ordinary line."""
        self._latest: Report | None = None

    @property
    def reports(self) -> list[Report]:
        return main.reports if (main := self.candidates.main) else []

    def feed(self, stream: int, text: str) -> None:
        *parts, rest = _BREAKS.split(self._unfinished[stream] + text)
        if parts and not rest and parts[-1].endswith("\r"):  # A line feed may follow.
            rest = parts[-2] + parts[-1]
            del parts[-2:]
        for piece, end in zip(parts[::2], parts[1::2], strict=True):
            ends_line, piece = end.endswith("\n"), self._hide(_ESCAPES.sub("", piece))
            self._read(stream, piece, is_bar=self._in_bar[stream] or not ends_line, is_last=ends_line)
            if ends_line and (line := piece.rstrip()):
                self.last_lines.append(line[:500])
            # A bar is wiped with spaces to make room for an ordinary line.
            self._in_bar[stream] = not ends_line and not piece.isspace()
        self._unfinished[stream] = rest[-_LONGEST_LINE:]

    def settle(self) -> None:
        """While the command is quiet. A bar's latest drawing is followed by no break until its next."""
        for stream, text in enumerate(self._unfinished):
            if self._in_bar[stream] or text.endswith("\r"):
                self._read(stream, self._hide(_ESCAPES.sub("", text.rstrip("\r"))), is_bar=True)

    def close(self) -> None:
        for stream in (0, 1):
            self.feed(stream, "\n")
        # A closing line gives the score of the best checkpoint, if the command went back to that.
        last, reports = self._latest, self.reports
        is_alone = any(series.reports == [last] for series in self.candidates.series.values())
        if (
            last
            and is_alone
            and not last.agrees(reports[-1])
            and not self.candidates.in_doubt(has_ended=True)
        ):
            reports.append(last)

    def _read(self, stream: int, printed: str, *, is_bar: bool, is_last: bool = False) -> None:
        if is_bar and is_last and (bar := _BEHIND_A_BAR.search(printed)):  # Logged without wiping the bar.
            printed, is_bar = printed[bar.end() :], False
        line = _unnested(printed) if self._pattern else self._tables.as_pairs(_unnested(printed))
        values = {match["name"]: _number(match["number"]) for match in _PAIR.finditer(line)}
        for name, finder in self._names.items():
            if matches := sorted(_values(finder, line), key=lambda found: bool(_RECORD.search(found[0]))):
                values[name] = _number(matches[0][1]["number"])
        match = self._pattern.search(line) if self._pattern else None
        if match:
            numbers = {name: _number_in(text) for name, text in match.groupdict().items()}
            values |= {name: _number(text) for name, text in numbers.items() if text}
        if len(self.seen) < 10_000:
            self.seen.update(values.keys())
        self.required |= {name: values[name] for name in self._names if name in values}
        if heading := _HEADING.fullmatch(line[:100]):
            self._headings[stream] = heading[1]
        found = [] if self._pattern else self._find(line, self._headings[stream])
        if is_last and (not is_bar or ((match or found) and self._drawn[stream] == {False})):
            # Keras adds the metric as it closes each epoch's bar, so that is new even if it is equal.
            is_bar, self._drawn[stream] = False, set()
        elif line.strip():
            self._drawn[stream].add(bool(match or found))
        others = self.required | values
        if match and (number := _number_in(match[self._group])):
            self._add((stream, is_bar), Series(self._metric, (), ""), number, others)
        for index, (before, value) in enumerate(found):
            series = Series(self._metric, _words(before), printed[:300], bool(_RECORD.search(before[-40:])))
            after = _SPLIT.findall(line, value.end())
            self._add_value((stream, is_bar, index, *series.words, "", *after), series, value, others)
        if not self._pattern and self._metric.lower() in line.lower():
            for _, value in _values(self._held_out, line):
                series = Series(value["name"], (), printed[:300], is_aside=True)
                self._add((stream, is_bar, None, value["name"]), series, value["number"], {})

    def _find(self, line: str, heading: str) -> list[tuple[str, re.Match[str]]]:
        """The metric's values, each with the text before it. "valid loss" also finds "valid set | loss"."""
        if self._last_word not in line:
            return []
        found = [(f"{heading} {before}", match) for before, match in _values(self._whole, line)]
        if self._qualifiers and not found:
            in_order = ".*".join(rf"(?<!\w){re.escape(word)}(?!\w)" for word in self._qualifiers)
            for before, match in _values(self._last, line):
                text = f"{heading} {before[-500:]}"
                given = re.match(f".*{in_order}", text)
                if given and not _OTHER_SPLIT.search(text, given.end()):
                    found.append((text, match))
        return found

    def _add_value(
        self, form: tuple[object, ...], series: Series, match: re.Match[str], others: dict[str, float]
    ) -> None:
        number, second = match["number"], _SECOND.match(match.string, match.end())
        if second:
            # A running mean begins with the first batch's value.
            series.is_mean = bool(second["mean"]) or (second["number"] == number and "(" in second[0])
            if self.candidates.series.get(form, series).is_mean:
                number = second["number"]
            else:
                self._add((*form, None), replace(series, is_aside=True, reports=[]), second["number"], {})
        self._add(form, series, number, others)

    def _add(self, form: tuple[object, ...], new: Series, number: str, others: dict[str, float]) -> None:
        """`form` begins with the stream, and whether the line is a bar."""
        known, report = self.candidates.series, Report.printed(number.replace(",", ""), others)
        if (new.is_record and math.isinf(report.value)) or (form not in known and len(known) >= _MOST_SERIES):
            return
        series = known.setdefault(form, new)
        # A bar repeats its value with each drawing.
        if not (form[1] and series.reports and str(series.reports[-1].value) == str(report.value)):
            series.reports.append(report)
            self._latest = self._latest if series.is_record or series.is_aside else report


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
