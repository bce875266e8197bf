"""The live view, the plain lines and the closing summary."""

import io
import sys
from dataclasses import replace

import pytest
from report_studies import tuned
from rich.console import Console

from tunestream import wording
from tunestream.cli import main
from tunestream.report.lines import PlainLines
from tunestream.report.live import LiveView
from tunestream.report.observers import observers_for
from tunestream.report.summary import print_summary
from tunestream.store.database import SegmentResult
from tunestream.tuning.events import Progress, Standing


def standing(number, state, step, value):
    params = {"fixed": 1, "lr": 1e-4 * (number + 1), "[red]\x1b[2J": number, "mix": {"a": 0.25, "b": 0.75}}
    return Standing(number, params, state, step, value)


PROGRESS = Progress(
    budget="10x",
    used=0.42,
    steps=100,
    seconds=60,
    seconds_left=83,
    tokens_per_second=3034.2,
    trials=7,
    best=3,
    leaders=[standing(3, "finished", 100, 2.12), standing(0, "finished", 100, 2.4)],
    running=[standing(6, "paused", 12, None)],
    fixed=["fixed", "mix"],
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def live_view(width):
    console = Console(file=io.StringIO(), force_terminal=True, width=width, color_system=None)
    view = LiveView("loss", console)
    view.update(PROGRESS)
    shown = console.file.getvalue()
    view.close()
    return shown


def test_the_live_view_shows_budget_time_speed_and_leaders():
    shown = live_view(100)
    assert "42% of 10x  1m 23s left  3,034 tokens/s  7 trials" in shown
    rows = [line.split() for line in shown.splitlines()[-4:]]
    assert rows[0] == ["trial", "state", "step", "loss", "lr", "[red]\\x1b[2J"]
    assert rows[1] == ["3", "best", "100/100", "2.120", "4e-4", "3"]
    assert rows[3][:4] == ["6", "running", "12/100", "-"]


def test_a_narrow_terminal_loses_whole_columns():
    assert live_view(40).splitlines()[-3].split() == ["3", "best", "100/100", "2.120", "4e-4"]


@pytest.mark.parametrize(
    ("stream", "term", "kind"),
    [(Terminal, "xterm", LiveView), (Terminal, "dumb", PlainLines), (io.StringIO, "xterm", PlainLines)],
)
def test_only_a_terminal_that_can_be_redrawn_gets_the_live_view(monkeypatch, stream, term, kind):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setenv("TERM", term)
    assert [type(observer) for observer in observers_for([], None, terminal=True)] == [kind]
    assert observers_for([], None, terminal=False) == []


def test_the_live_view_heeds_no_color_and_leaves_a_piped_stdout_alone(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("NO_COLOR", "1")
    tuned(objective=lambda trial: print("mine") or 1.0, steps=1, budget="2x")
    assert sys.stderr is terminal and capsys.readouterr().out == "mine\nmine\n"
    assert "of 2x" in terminal.getvalue() and "\x1b[3" not in terminal.getvalue()


def test_plain_lines_tell_of_segments_but_flood_no_log(capsys):
    lines = PlainLines("loss")
    paused = SegmentResult(6, 0, 12, "paused", 2.5, 12, 1, 1, 60)
    for tick in range(1000):
        lines.update(replace(PROGRESS, seconds=60 + tick / 10_000, last=paused, last_params={"lr": 3e-4}))
    lines.update(replace(PROGRESS, last=SegmentResult(3, 12, 100, "finished", 2.12, 88, 1, 1, 60)))
    for seconds in range(61, 100):
        lines.update(replace(PROGRESS, seconds=seconds))
    lines.close()
    printed, status = capsys.readouterr(), "[42% of 10x, 1m 23s left, 3,034 tokens/s]"
    assert printed.out == "" and printed.err.splitlines() == [
        f"{status} trial 6 paused at step 12/100, loss 2.500: lr=3e-4",
        f"{status} trial 3 finished, loss 2.120, the best so far",
        f"{status} trial 6 at step 12/100",
        "7 trials in 1m 39s, with 42% of a budget of 10x.",
    ]


def test_lines_of_fine_tuning_count_in_epochs_and_name_only_what_varies(capsys):
    running = replace(PROGRESS.running[0], step=250, training={"train_loss": 1.5, "grad_norm": 0.25})
    lines, progress = PlainLines("loss"), replace(PROGRESS, epochs=1.0, fixed=["warmup"], running=[running])
    paused = SegmentResult(6, 0, 15, "paused", 2.5, 15, 1, 1, 60)
    lines.update(replace(progress, last=paused, last_params={"lr": 3e-4, "warmup": 0.05}))
    lines.update(replace(progress, seconds=100))
    assert [line.partition("] ")[2] for line in capsys.readouterr().err.splitlines()] == [
        "trial 6 paused at 0.15 epochs, loss 2.500: lr=3e-4",
        "trial 6 at 2.5 epochs, train loss 1.5, grad norm 0.25",
    ]


def test_the_summary_sets_the_models_side_by_side(study, capsys):
    print_summary(study)
    printed = capsys.readouterr()
    rows = [line.split() for line in printed.out.splitlines()]
    assert ["base", "default", "best"] in rows
    assert ["test", "loss", *(f"{study[name].test:.3f}" for name in ("base", "default", "best"))] in rows
    assert any(
        row[:1] == ["learning_rate"] and row[-1] == wording.setting(study.best.params["learning_rate"])
        for row in rows
    )
    assert any(row[:1] == ["length"] and row[-1] == "epochs" for row in rows)
    assert study.verdict in printed.out.splitlines() and f"{study.path}/report.html" in printed.out
    assert printed.err == "" and "\x1b" not in printed.out


def test_the_summary_survives_a_diverged_default_and_an_ascii_terminal(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    space = "größe={choices: [nan, 2], prior: nan}"
    assert main(["sweep", space, "--metric=loss", f"--out={tmp_path}", "--", "echo", "loss={größe}"]) == 0
    rows = [line.split() for line in out.buffer.getvalue().decode().splitlines()]
    assert ["loss", "diverged", "2.000"] in rows and ["gr\\xf6\\xdfe", "nan", "2"] in rows


@pytest.mark.parametrize(
    ("spell", "value", "text"),
    [
        (wording.score, 2.4, "2.400"),
        (wording.score, 12345.6, "12,346"),
        (wording.score, -1.5e-7, "-1.500e-7"),
        (wording.score, 999.97, "1000"),
        (wording.setting, 0.00067, "6.7e-4"),
        (wording.setting, 0.001, "1e-3"),
        (wording.setting, 1024.0, "1024.0"),
        (wording.setting, 1.0, "1.0"),
        (wording.setting, 1, "1"),
        (wording.setting, {"a": 0.004, "b": 0.996}, "a 0.4%, b 100%"),
        (wording.amount, 999_700, "1M"),
        (wording.duration, 59.7, "1m 00s"),
        (wording.duration, 7380, "2h 03m"),
    ],
)
def test_numbers_are_spelled_for_people(spell, value, text):
    assert spell(value) == text
