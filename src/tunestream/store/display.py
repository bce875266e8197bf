"""A result as table rows, as text for a terminal, and as HTML for a notebook."""

from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from tunestream.store.database import scalars
from tunestream.store.records import MODELS, Conclusion
from tunestream.store.trial_result import TrialResult
from tunestream.wording import counted, flat, length, printable, score, setting

FIXED_COLUMNS = ["number", "state", "step", "value", "seconds", "cause"]


def rows(trials: Sequence[TrialResult]) -> list[dict[str, Any]]:
    found = []
    for trial in trials:
        seconds = sum(segment.seconds for segment in trial.segments)
        fixed = (trial.number, trial.state, trial.step, trial.value, seconds, trial.cause)
        row = dict(zip(FIXED_COLUMNS, fixed, strict=True))
        for prefix, values in (("params", flat(trial.params)), ("records", scalars(trial.records))):
            row |= {f"{prefix}.{name}" if name in row else name: value for name, value in values.items()}
        found.append(row)
    return found


def summary(
    values: Mapping[str, Any], trials: Sequence[TrialResult], conclusion: Conclusion, epoch: int | None
) -> list[str]:
    states = Counter(trial.state if trial.segments else "started" for trial in trials)
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
    lines = [f"Study {values['status']}: {counted(len(trials), 'trial')}{f' ({counts})' if counts else ''}"]
    if values["budget"]:
        runs = values["runs"]
        lines.append(f"Spent {runs:.3g}x in {values['seconds'] or 0:.0f}s, of a budget of {values['budget']}")
    if conclusion.final:
        lines.append(
            f"The default and the best were trained again for {length(conclusion.final.length, epoch)}"
        )
    for name in MODELS:
        if (entry := values[name]) and entry.validation is not None:
            trial = f" (trial {entry.trial})" if "trial" in entry else ""
            trained = (
                f", after {length(entry.epochs * epoch, epoch)}" if epoch and entry.get("epochs") else ""
            )
            test = "" if entry.test is None else f", on the test set {score(entry.test)}"
            lines.append(
                f"{name.capitalize()}{trial}: {values['metric']} {score(entry.validation)}{test}{trained}"
            )
    if (best := values["best"]) and (winner := trials[best.trial]).state == "paused":
        lines.append(f"Every full run failed, so the best has only {winner.step} of {values['steps']} steps")
    for title, gain in (("over the default", conclusion.gain), ("from the settings", conclusion.tuning_gain)):
        if gain and (gain is conclusion.gain or gain != conclusion.gain):
            interval = f" (95% interval {score(gain.low)} to {score(gain.high)})" * (gain.low is not None)
            lines.append(f"Gain {title}: {score(gain.value)}{interval}")
    is_plain = conclusion.verdict and "setup" not in values  # `run` prints a summary of its own.
    return [*lines, conclusion.verdict or "", *(conclusion.advice or ())] if is_plain else lines


def table(trials: Sequence[TrialResult], metric: str) -> list[list[str]]:
    params = [flat(trial.params) for trial in trials]
    names = list(dict.fromkeys(name for own in params for name in own))
    body = [
        [str(t.number), t.state, str(t.step), score(t.value), *(setting(own.get(n, "-")) for n in names)]
        for t, own in zip(trials, params, strict=True)
    ]
    return [["trial", "state", "step", metric, *names], *body] if body else []


def front(trials: Sequence[TrialResult], values: Sequence[Mapping[str, float]]) -> list[list[str]]:
    named = [["on the front", *values[0]]] if trials else []
    named += [[f"trial {t.number}", *map(score, own.values())] for t, own in zip(trials, values, strict=True)]
    return [[*map(printable, start), *row[4:]] for start, row in zip(named, table(trials, ""), strict=True)]


def as_text(lines: list[str], *tables: list[list[str]]) -> str:
    for cells in filter(None, tables):
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [*lines, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)]
    return "\n".join(lines)


def as_html(lines: list[str], *tables: list[list[str]]) -> str:
    def html_row(row: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = "".join(
        f"<table>{html_row(head, 'th')}{''.join(html_row(row, 'td') for row in rows)}</table>"
        for head, *rows in filter(None, tables)
    )
    return f"<div><p>{'<br>'.join(map(escape, lines))}</p>{body}</div>"
