"""What `run` prints at the end."""

import shlex

from rich.console import Console
from rich.text import Text

from tunestream import wording
from tunestream.export.vllm import vllm_command
from tunestream.store.models import short_names
from tunestream.store.result import Result, description_of, front_table, models_of
from tunestream.tasks import task_named
from tunestream.verdict import importance, tables
from tunestream.verdict.advice import advice_of
from tunestream.verdict.sentence import choice_of_model, verdict_of

_STYLES = {"real": "bold green", "worse": "bold red", "none": "bold red", "unconfirmed": "bold yellow"}


def print_summary(result: Result) -> None:
    """Only a terminal gets wrapped sentences, and commands are never wrapped, so they can be copied."""
    console = Console(highlight=False, force_jupyter=False, soft_wrap=True)
    outcome, verdict = verdict_of(result)
    for block in (
        aligned(_shortened(result, tables.models(result))),
        _side_by_side(result),
        aligned([[*map(wording.printable, row)] for row in front_table(result)]),
        aligned(tables.gains(result)),
        aligned(tables.confirmations(result)),
    ):
        if block:
            console.print(Text("\n").join([Text(), *block]))
    console.print()
    for line in filter(None, [tables.final_note(result), choice_of_model(result)]):
        _say(console, Text(line))
    _say(console, Text(verdict, _STYLES.get(outcome, "bold")))
    for line in filter(None, [importance.mixture_findings(result), *advice_of(result)]):
        _say(console, Text(line), bullet=True)
    if result.path:
        console.print(Text("\n".join(_next_steps(result, wording.short_path(result.path)))))


def _say(console: Console, text: Text, *, bullet: bool = False) -> None:
    lines = text.wrap(console, min(console.width, 110) - 2) if console.is_terminal else [text]
    for index, line in enumerate(lines):
        line.rstrip()
        console.print(Text(("  " if index else "- ") if bullet else "") + line)


def _shortened(result: Result, table: tables.Table) -> tables.Table:
    """The table with short names for models, since whole Hub ids would not fit 80 columns."""
    names = {wording.printable(k): wording.printable(v) for k, v in short_names(models_of(result)).items()}
    return [[names.get(cell, cell) for cell in row] for row in table]


def _side_by_side(result: Result) -> list[Text]:
    """Scores and winning values in one table, so that each model has one column."""
    scores, recipe = tables.scores(result), _shortened(result, tables.recipe(result))
    if not scores:
        return []
    head, table = scores[0], list(scores)
    split, sources = tables.by_source(result)
    if len(names := sources.get("best", {})) > 1:
        at = next((i for i, row in enumerate(table) if row[0].startswith(split)), len(table) - 1) + 1
        table[at:at] = [
            [f"  {wording.printable(name)}", *(wording.score(sources.get(m, {}).get(name)) for m in head[1:])]
            for name in names
        ]
    if recipe:
        table.append([""] * len(head))
        for row in recipe[1:]:
            cells = dict(zip(recipe[0], row, strict=True))
            table.append([cells.get(name, "") for name in head])
    return aligned(tables.titled(result, table), bold=head.index("best") if "best" in head else None)


def aligned(table: tables.Table, bold: int | None = None) -> list[Text]:
    cells = [[Text(cell) for cell in row] for row in table]
    for index, column in enumerate(zip(*cells, strict=True)):
        width = max(cell.cell_len for cell in column)
        for row, cell in enumerate(column):
            cell.align("right" if index else "left", width)
            cell.stylize("bold" if index == bold else "dim" if row == 0 else "")
    lines = [Text("   ").join(row) for row in cells]
    for line in lines:
        line.rstrip()
    return lines


def _next_steps(result: Result, folder: str) -> list[str]:
    lines = []
    if result.path and (result.path / "best").is_dir() and (described := description_of(result)):
        code = task_named(described.variant).loading_code(described, f"{folder}/best")
        lines += ["", "Load the model:", *(f"    {line}" for line in code.splitlines())]
        task, export = task_named(described.variant), f"    tunestream export {shlex.quote(folder)}"
        if task.saves_adapter(described):
            if command := vllm_command(described, result.path / "best", f"{folder}/best"):
                lines += ['Or serve it with vLLM, and ask for the model "tuned":', f"    {command}"]
            lines += ["Or make a stand-alone model:", f"{export} --merge"]
        if task.export_format:
            lines += [
                f"Or convert it to {task.export_format.upper()}:",
                f"{export} --format {task.export_format}",
            ]
    if result.path and (result.path / "report.html").is_file():
        lines += ["", f"Report: {folder}/report.html ({tables.effort(result)})"]
    return lines
