"""The parts of plotly's JSON that the plots share. A colour is the name of a variable in report.css."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from tunestream import wording

Figure = dict[str, Any]
Trace = dict[str, Any]


def literal(text: str) -> str:
    """Plotly reads tags, entities and links in every label."""
    return escape(wording.printable(text), quote=False)


def tick_label(text: str) -> str:
    return literal(text if len(text) <= 26 else f"{text[:25]}…")


def figure(traces: Sequence[Trace], x: dict[str, Any], y: dict[str, Any], **layout: Any) -> Figure:
    return {"data": [trace for trace in traces if trace["x"]], "layout": {"xaxis": x, "yaxis": y, **layout}}


def scatter(mode: str, points: Sequence[Sequence[Any]], **settings: Any) -> Trace:
    """Each of `points` begins with x and y."""
    x, y = ([point[index] for point in points] for index in (0, 1))
    return {"type": "scatter", "mode": mode, "x": x, "y": y, **settings}


def upright_line(x: float, colour: str, dash: str) -> dict[str, Any]:
    line = {"color": colour, "width": 1.5, "dash": dash}
    return {"type": "line", "line": line, "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper"}


def axis(title: str = "", **settings: Any) -> dict[str, Any]:
    return {"title": {"text": literal(title)}, **settings} if title else settings


def log_axis(low: float, high: float, spell: Callable[[float], str] = wording.number) -> dict[str, Any]:
    """With round ticks in full, where plotly would label those between powers of ten with one digit."""
    decades = math.log10(high) - math.log10(low)
    multiples = (1, 2, 5) if decades < 2.2 else (1, 3) if decades < 3.2 else (1,)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1, math.ceil(decades / 7) or 1)
    ticks = [float(f"{multiple}e{power}") for power in powers for multiple in multiples if power < 308]
    if decades < 0.7:
        return {"type": "log"}
    return {"type": "log", "tickvals": ticks, "ticktext": list(map(spell, ticks))}


@dataclass(frozen=True)
class ScoreScale:
    """The range of scores in view. A few trials that nearly diverged must not flatten all the others."""

    low: float
    high: float
    log: bool
    maximize: bool

    @classmethod
    def around(cls, values: Sequence[float], *, maximize: bool, keep: Sequence[float] = ()) -> "ScoreScale":
        ordered = sorted(values or keep, reverse=maximize) or [0.0]
        best, third_quartile = ordered[0], ordered[len(ordered) * 3 // 4]
        if not maximize and best > 0 and third_quartile > 30 * best:
            shown = [value for value in ordered if value <= 1e3 * third_quartile]
            shown += [value for value in keep if value > 0]
            return cls(min(shown), max(shown), True, maximize)
        reach = 2 * abs(third_quartile - best) or math.inf
        shown = [value for value in ordered if abs(value - best) <= reach] + list(keep)
        return cls(min(shown), max(shown), False, maximize)

    @property
    def _ends(self) -> tuple[float, float]:
        return (math.log10(self.low), math.log10(self.high)) if self.log else (self.low, self.high)

    def _beyond(self, margin: float) -> tuple[float, float]:
        low, high = self._ends
        room = margin * (high - low or abs(high) or 1)
        return max(low - room, -1e308), min(high + room, 1e308)

    @property
    def off_scale(self) -> float:
        """Where the trials that are out of view, or have no score, are drawn: just past the worst end."""
        place = self._beyond(0.07)[0 if self.maximize else 1]
        return float(10 ** min(place, 308)) if self.log else place

    def holds(self, value: float | None) -> bool:
        return value is not None and self.low <= value <= self.high

    def axis(self, title: str = "") -> dict[str, Any]:
        near, far = self._beyond(0.06), self._beyond(0.13)
        ends = [far[0], near[1]] if self.maximize else [near[0], far[1]]
        return axis(title, range=ends, **(log_axis(self.low, self.high) if self.log else {}))
