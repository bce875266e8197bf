"""Progress as a view that is redrawn in place."""

import sys
from typing import Any

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from tunestream import wording
from tunestream.report.lines import closing_line, pace
from tunestream.tuning.events import Progress

_STYLES = {"best": "bold green", "running": "cyan"}
_MOST_RUNNING = 8
_SECONDS_BETWEEN_DRAWS = 0.2


class LiveView:
    """It draws only when it is updated: a thread of its own would take the interpreter from training."""

    def __init__(self, metric: str = "value", console: Console | None = None) -> None:
        self._metric = wording.printable(metric)
        self._console = console or Console(stderr=True, force_terminal=True, highlight=False)
        # What an objective prints into a pipe must stay in the pipe.
        shares_screen = bool(sys.stdout) and sys.stdout.isatty()
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=shares_screen
        )
        self._latest: Progress | None = None
        self._drawn_at = 0.0

    def update(self, progress: Progress) -> None:
        is_first, self._latest = self._latest is None, progress
        if is_first:
            self._live.start()
            self._console.show_cursor()  # A killed process could not bring it back.
        if is_first or not progress.last or progress.seconds - self._drawn_at >= _SECONDS_BETWEEN_DRAWS:
            self._drawn_at = progress.seconds
            self._live.update(self._view(progress), refresh=True)

    def close(self) -> None:
        self._live.stop()
        if self._latest:
            self._console.print(Text(closing_line(self._latest)), soft_wrap=True)

    def _view(self, progress: Progress) -> RenderableType:
        facts = "  ".join([*pace(progress), wording.counted(progress.trials, "trial")])
        text = Text.assemble((f"{progress.used:4.0%}", "bold"), f" of {progress.budget}  ", facts)
        width = max(4, min(30, self._console.width - len(text) - 2))
        head = Table.grid(Column(width=width), Column(no_wrap=True), padding=(0, 1))
        head.add_row(ProgressBar(1.0, progress.used, width=width, complete_style="cyan"), text)
        return Group("", head, "", *self._table(progress))

    def _table(self, progress: Progress) -> list[Text]:
        """A narrow terminal loses whole columns."""
        running = {trial.number: "running" for trial in progress.running}
        trials = [trial for trial in progress.leaders if trial.number not in running]
        trials += progress.running[:_MOST_RUNNING]
        states = {progress.best: "best"} | running
        rows = [
            {
                "trial": str(trial.number),
                "state": states.get(trial.number, trial.state),
                "trained" if progress.epochs else "step": progress.position(trial.step),
                self._metric: wording.score(trial.value),
                # The space keeps a parameter apart from a column of the same name.
                **{f"{name} ": _cell(v) for name, v in trial.params.items() if name not in progress.fixed},
                **{wording.metric_name(name): _cell(v) for name, v in trial.training.items()},
            }
            for trial in trials
        ]
        lines = [Text(style="dim"), *(Text(style=_STYLES.get(row["state"], "")) for row in rows)]
        for name in dict.fromkeys(name for row in rows for name in row):
            cells = [wording.printable(name.rstrip()), *(row.get(name, "") for row in rows)]
            if lines[0].cell_len + (width := max(map(cell_len, cells)) + 2) <= self._console.width:
                for line, cell in zip(lines, cells, strict=True):
                    line.append(" " * (width - cell_len(cell)) + cell)
        return lines


def _cell(value: Any) -> str:
    if isinstance(value, dict) and wording.is_mixture(value):
        return "/".join(f"{100 * part:.0f}" for part in value.values())
    text = wording.setting(value)
    return text if len(text) <= 24 else f"{text[:8]}...{text[-13:]}"
