"""A result as table rows, as text for a terminal, and as HTML for a notebook."""

from collections import Counter
from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunestream.store.result import Result, TrialResult

FIXED_COLUMNS = ["number", "state", "step", "value", "seconds", "cause"]


def scalars(records: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in records.items() if not isinstance(value, list | dict)}


def _flat(params: Mapping[str, Any]) -> dict[str, Any]:
    """A mixture has a column for each source."""
    flat: dict[str, Any] = {}
    for name, value in params.items():
        flat |= (
            {f"{name}.{key}": part for key, part in value.items()}
            if isinstance(value, dict)
            else {name: value}
        )
    return flat


def rows(result: "Result") -> list[dict[str, Any]]:
    table = []
    for trial in result.trials:
        seconds = sum(segment.seconds for segment in trial.segments)
        fixed = (trial.number, trial.state, trial.step, trial.value, seconds, trial.cause)
        row = dict(zip(FIXED_COLUMNS, fixed, strict=True))
        for prefix, values in (("params", _flat(trial.params)), ("records", scalars(trial.records))):
            row |= {f"{prefix}.{name}" if name in row else name: value for name, value in values.items()}
        table.append(row)
    return table


def leaders(result: "Result", count: int) -> list["TrialResult"]:
    """The winner, then those that got furthest, the better first."""
    sign, best = -1 if result.direction == "maximize" else 1, result.best and result.best.trial
    scored = [trial for trial in result.trials if trial.state in ("finished", "paused") and trial.curve]
    return sorted(scored, key=lambda t: (t.number != best, -t.step, sign * (t.value or 0)))[:count]


def spell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else getattr(value, "__name__", None) or str(value)


def _summary(result: "Result") -> list[str]:
    states = Counter(trial.state if trial.segments else "started" for trial in result.trials)
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
    trials = f"{len(result.trials)} trial{'s' * (len(result.trials) != 1)}"
    lines = [f"Study {result.status}: {trials}{f' ({counts})' if counts else ''}"]
    if result.budget:
        runs = result.steps_spent / result.steps
        lines.append(f"Spent {runs:.3g}x in {result.seconds or 0:.0f}s, of a budget of {result.budget}")
    if final := result.get("final"):
        lines.append(f"The default and the best were trained again for {final['length']:,} tokens")
    for name in ("base", "default", "best"):
        if (entry := result[name]) and entry.validation is not None:
            trial = f" (trial {entry.trial})" if "trial" in entry else ""
            test = "" if entry.test is None else f", on the test set {spell(entry.test)}"
            lines.append(f"{name.capitalize()}{trial}: {result.metric} {spell(entry.validation)}{test}")
    if (gain := result.gain) and gain.get("value") is not None:
        interval = f"95% interval {spell(gain.get('low'))} to {spell(gain.get('high'))}"
        lines.append(f"Gain over the default: {spell(gain.value)} ({interval})")
    return lines


def _table(result: "Result", count: int) -> list[list[str]]:
    trials = leaders(result, count)
    params = [_flat(trial.params) for trial in trials]
    names = list(dict.fromkeys(name for flat in params for name in flat))
    body = [
        [spell(cell) for cell in (trial.number, trial.state, trial.step, trial.value, *map(flat.get, names))]
        for trial, flat in zip(trials, params, strict=True)
    ]
    return [["trial", "state", "step", result.metric or "value", *names], *body] if body else []


def as_text(result: "Result") -> str:
    table = _table(result, 5)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "\n".join(_summary(result) + ([""] if lines else []) + lines)


def as_html(result: "Result") -> str:
    table = "".join(
        "<tr>"
        + "".join(f"<t{'d' if i else 'h'}>{escape(cell)}</t{'d' if i else 'h'}>" for cell in row)
        + "</tr>"
        for i, row in enumerate(_table(result, 10))
    )
    return f"<div><p>{'<br>'.join(map(escape, _summary(result)))}</p><table>{table}</table></div>"
