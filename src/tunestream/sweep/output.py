"""The values that a command prints: its lines and progress bars, sorted into series."""

import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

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
_BEST = re.compile(r"\b(?:best|lowest|highest|min|max)\s+(?:[a-z]+\s+)?$", re.IGNORECASE)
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


class _Line(NamedTuple):
    stream: int
    is_bar: bool
    printed: str
    text: str
    """With a table's row, or nested JSON, as `name: value` pairs."""
    heading: str
    """The split that the stream last announced, in a line such as "Validation:"."""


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


class _Search:
    """Finds one name's values in lines, and adds them to its candidates."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates, self._name = candidates, candidates.name
        *self._qualifiers, self.last_word = self._name.split() or [self._name]
        whole = re.escape(self._name)
        self._whole, self._last = _finder(whole), _finder(re.escape(self.last_word))
        # In "loss=0.6 val=0.5", the name is said only once.
        bare = "" if re.search(f"(?i){HELD_OUT}", self._name) else rf"|(?:{HELD_OUT})(?= ?[:=] ?-?\d+\.\d)"
        self._held_out = _finder(
            rf"(?i:(?:{HELD_OUT}|v)(?:[_/.-]?| (?!(?-i:{whole}))){whole}|{whole}[_/.-](?:{HELD_OUT}){bare})"
        )

    def find(self, line: str, heading: str) -> list[tuple[str, re.Match[str]]]:
        """Each value with the text before it. "valid loss" also finds "valid set | loss"."""
        if self.last_word not in line:
            return []
        found = [(f"{heading} {before}", match) for before, match in _values(self._whole, line)]
        if self._qualifiers and not found:
            end = r"(?:(?!\w)|(?<!\d)(?=\d))"  # The advice names valid_1 without its number.
            in_order = ".*".join(rf"(?<!\w){re.escape(word)}{end}" for word in self._qualifiers)
            for before, match in _values(self._last, line):
                text = f"{heading} {before[-500:]}"
                given = re.match(f".*{in_order}", text)
                if given and not _OTHER_SPLIT.search(text, given.end()):
                    found.append((text, match))
        return found

    def read(self, line: _Line, others: dict[str, float]) -> None:
        add, place = partial(self._candidates.add, is_bar=line.is_bar), (line.stream, line.is_bar)
        for index, (before, match) in enumerate(self.find(line.text, line.heading)):
            series = Series(self._name, _words(before), line.printed, bool(_BEST.search(before[-40:])))
            form = (*place, index, *series.words, "", *_SPLIT.findall(line.text, match.end()))
            number = match["number"]
            if second := _SECOND.match(line.text, match.end()):
                # A running mean begins with the first batch's value.
                series.is_mean = bool(second["mean"]) or (second["number"] == number and "(" in second[0])
                if self._candidates.series.get(form, series).is_mean:
                    number = second["number"]
                else:
                    near_miss = replace(series, is_near_miss=True, reports=[])
                    add((*form, None), near_miss, Report.printed(second["number"], {}))
            add(form, series, Report.printed(number, others, before[-200:] + match["name"]))
        if self._name.lower() in line.text.lower():
            for _, match in _values(self._held_out, line.text):
                near_miss = Series(match["name"], (), line.printed, is_near_miss=True)
                add((*place, None, match["name"]), near_miss, Report.printed(match["number"], {}))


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
        self.candidates = {name: Candidates(name) for name in (*required, metric)}
        self._pattern = re.compile(pattern) if pattern else None
        self._groups = {metric: 1, **self._pattern.groupindex} if self._pattern else {}
        self._searches = {n: _Search(found) for n, found in self.candidates.items() if n not in self._groups}
        self._tables = Tables([search.last_word for search in self._searches.values()])
        self.seen: Counter[str] = Counter()
        """Every name that came with a number."""
        self.last_lines: deque[str] = deque(maxlen=200)
        self._unfinished, self._in_bar, self._headings = ["", ""], [False, False], ["", ""]
        self._drawn: list[set[bool]] = [set(), set()]
        """Whether the drawings of a bar had the metric, since the stream's last ordinary line."""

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

    def read_bars(self) -> None:
        """Call while the command is quiet: no break follows a bar until it is drawn again."""
        for stream, text in enumerate(self._unfinished):
            if self._in_bar[stream] or text.endswith("\r"):
                self._read(stream, self._hide(_ESCAPES.sub("", text.rstrip("\r"))), is_bar=True)

    def close(self) -> None:
        for stream in (0, 1):
            self.feed(stream, "\n")
        for candidates in self.candidates.values():
            candidates.close()

    def _read(self, stream: int, printed: str, *, is_bar: bool, is_last: bool = False) -> None:
        if is_bar and is_last and (bar := _BEHIND_A_BAR.search(printed)):  # Logged without wiping the bar.
            printed, is_bar = printed[bar.end() :], False
        text = self._tables.as_pairs(plain := _unnested(printed))
        match = self._pattern.search(plain) if self._pattern else None
        grouped = {n: x for n, group in self._groups.items() if match and (x := _number_in(match[group]))}
        numbers = {pair["name"]: pair["number"] for pair in _PAIR.finditer(text)} | grouped
        others = {name: float(number.replace(",", "")) for name, number in numbers.items()}
        if len(self.seen) < 10_000:
            self.seen.update(others.keys())
        if heading := _HEADING.fullmatch(text[:100]):
            self._headings[stream] = heading[1]
        search = self._searches.get(self._metric)
        has_metric = bool(search.find(text, self._headings[stream]) if search else match)
        if is_last and (not is_bar or (has_metric and self._drawn[stream] == {False})):
            # Keras adds the metric as it closes each epoch's bar, so that is new even if it is equal.
            is_bar, self._drawn[stream] = False, set()
        elif text.strip():
            self._drawn[stream].add(has_metric)
        for name, candidates in self.candidates.items():
            if name in self._searches:
                self._searches[name].read(
                    _Line(stream, is_bar, printed[:300], text, self._headings[stream]), others
                )
            elif name in grouped:
                series, report = Series(name, (), printed[:300]), Report.printed(grouped[name], others)
                candidates.add((stream, is_bar), series, report, is_bar=is_bar)
            if reports := candidates.reports:
                others[name] = reports[-1].value


def _unnested(line: str) -> str:
    """In a line of JSON, {"val": {"loss": 0.3}} gives val.loss."""
    if line.startswith('{"') and line.count("{") > 1:
        with suppress(ValueError, RecursionError):
            return json.dumps(flat(json.loads(line)), ensure_ascii=False)
    return line


def _number_in(text: str | None) -> str | None:
    match = re.search(_NUMBER, text or "")
    return match[0] if match else None
