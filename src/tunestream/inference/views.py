"""What `eval` and `compare` print."""

from typing import Any

from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.inference.comparison import Comparison
from tunestream.inference.evaluation import Evaluation
from tunestream.store.records import Gain
from tunestream.verdict.sentence import interval

_LONGEST_SETTING = 60


def print_evaluation(found: Evaluation) -> None:
    base, several = found.base, len(found.rows) > 1
    rival = found.study.setup.baseline if base and base.is_guess else "base"
    table = [["", rival, "tuned", "gain", "95% interval"] if base else ["", "tuned"]]
    for metric in found.metrics:
        models = [model.scores[metric.label] for model in (base, found.best) if model]
        gain = _gain(found.gains[metric.label]) if base else []
        table.append([_titled(metric), *(wording.score(s.value) for s in models), *gain])
        for name in models[0].counts if several else ():
            table.append([f"  {name}", *(wording.score(s.by_source()[name]) for s in models)])
    _print_table(table)
    names = wording.listed([rows.source.name for rows in found.rows])
    _say(f"\nOn {wording.counted(found.examples, 'example')} of {wording.printable(names)}.")


def print_comparison(found: Comparison) -> None:
    a, b = (study.name for study in found.studies)
    table = [["", a, b, "gain", "95% interval"]]
    for metric in found.metrics:
        values = (wording.score(values[metric.label]) for values in found.values)
        table.append([_titled(metric), *values, *_gain(found.gains[metric.label])])
    _print_table(table)
    if found.differences:
        rows = [[key, *map(_setting, pair)] for key, pair in found.differences.items()]
        _print_table([["what differed", a, b], *rows], "left")
    examples = wording.counted(
        sum(found.examples.values()), "test example" if found.on_test_set else "example"
    )
    where = "that both hold out" if found.on_test_set else f"of {wording.listed(list(found.examples))}"
    _say(f"\n{_verdict(found)}, on {examples} {wording.printable(where)}.")
    if not found.differences:
        _say("Their recipes are the same.")


def _verdict(found: Comparison) -> str:
    (a, b), metric = (study.name for study in found.studies), found.metrics[0]
    gain = found.gains[metric.label]
    if gain.value == 0:
        return f"The two are equal in {_name(metric)}"
    if gain.value < 0:
        a, b, gain = b, a, Gain(-gain.value, gain.high and -gain.high, gain.low and -gain.low)
    size = f"by {wording.score(gain.value, 2)} in {_name(metric)} ({interval(gain)})"
    return (
        f"{b} is better: it beats {a} {size}"
        if gain.is_real
        else f"The difference is within noise: {b} leads {size}"
    )


def _name(metric: Metric) -> str:
    return wording.metric_name(metric.label)


def _titled(metric: Metric) -> str:
    return _name(metric) + " (lower is better)" * (metric.direction == "minimize")


def _gain(gain: Gain) -> list[str]:
    bounds = "-" if gain.low is None else f"{wording.score(gain.low, 2)} to {wording.score(gain.high, 2)}"
    return [wording.score(gain.value, 2), bounds]


def _setting(value: Any) -> str:
    text = "-" if value is None else wording.setting(value)
    return text if len(text) <= _LONGEST_SETTING else f"{text[: _LONGEST_SETTING - 23]}...{text[-20:]}"


def _print_table(rows: list[list[str]], justify: JustifyMethod = "right") -> None:
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 3), header_style="dim")
    table.add_column(rows[0][0], no_wrap=True)
    for title in rows[0][1:]:
        table.add_column(Text(title), justify=justify, overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(wording.printable(cell)) for cell in row))
    console = Console(highlight=False, force_jupyter=False)
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as captured:
        console.print(table)
    _say("\n" + "\n".join(line.rstrip() for line in captured.get().splitlines()))


def _say(text: str) -> None:
    encoding = Console().encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding))
