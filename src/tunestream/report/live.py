"""Progress as a view that is redrawn in place."""

import sys
from collections.abc import Collection, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tunestream import wording
from tunestream.report.lines import closing_line, pace
from tunestream.tuning.events import Progress, Standing

_GAP = 2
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
        head = self._head(progress)
        if not progress.leaders and not progress.running:
            return Group("", head)
        return Group("", head, "", self._table(progress))

    def _head(self, progress: Progress) -> RenderableType:
        facts = "  ".join([*pace(progress), wording.counted(progress.trials, "trial")])
        text = Text.assemble((f"{progress.used:4.0%}", "bold"), f" of {progress.budget}  ", facts)
        width = max(4, min(30, self._console.width - len(text) - 2))
        head = Table.grid(padding=(0, 1))
        head.add_column(width=width)
        head.add_column(no_wrap=True)
        head.add_row(ProgressBar(1.0, progress.used, width=width, complete_style="cyan"), text)
        return head

    def _table(self, progress: Progress) -> Table:
        running = {trial.number for trial in progress.running}
        trials = [trial for trial in progress.leaders if trial.number not in running]
        trials += progress.running[:_MOST_RUNNING]
        states = [
            "running" if trial.number in running else "best" if trial.number == progress.best else trial.state
            for trial in trials
        ]
        columns = [
            ["trial", *(str(trial.number) for trial in trials)],
            ["state", *states],
            ["trained" if progress.epochs else "step", *(progress.position(trial.step) for trial in trials)],
            [self._metric, *(wording.score(trial.value) for trial in trials)],
        ]
        room = self._console.width - sum(_width(column) for column in columns) + _GAP
        for column in [*_parameter_columns(trials, progress.fixed), *_training_columns(trials)]:
            if _width(column) <= room:
                columns.append(column)
                room -= _width(column)
        table = Table(box=None, padding=(0, _GAP // 2), pad_edge=False, header_style="dim")
        for index, column in enumerate(columns):
            table.add_column(Text(column[0]), justify="left" if index == 1 else "right", no_wrap=True)
        for row, state in enumerate(states, 1):
            style = {"best": "bold green", "running": "cyan"}.get(state)
            table.add_row(*(Text(column[row]) for column in columns), style=style)
        return table


def _parameter_columns(trials: Sequence[Standing], fixed: Collection[str]) -> list[list[str]]:
    names = dict.fromkeys(name for trial in trials for name in trial.params if name not in fixed)
    return [[wording.printable(name), *(_cell(trial, name) for trial in trials)] for name in names]


def _training_columns(trials: Sequence[Standing]) -> list[list[str]]:
    names = dict.fromkeys(name for trial in trials for name in trial.training)
    return [
        [wording.metric_name(name), *(wording.setting(trial.training.get(name, "-")) for trial in trials)]
        for name in names
    ]


def _cell(trial: Standing, name: str) -> str:
    value = trial.params.get(name, "")
    if isinstance(value, dict) and wording.is_mixture(value):
        return "/".join(f"{100 * part:.0f}" for part in value.values())
    text = wording.setting(value)
    if len(text) <= 24:
        return text
    return f"...{text[-21:]}" if "/" in text else f"{text[:21]}..."  # Paths and Hub ids differ at the end.


def _width(column: list[str]) -> int:
    return max(Text(cell).cell_len for cell in column) + _GAP
