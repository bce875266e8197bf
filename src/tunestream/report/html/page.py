"""What the page says: plain values for the template, which escapes them, and the figures by id."""

import re
from collections import Counter
from itertools import groupby
from typing import Any

from tunestream import wording
from tunestream.config.models import candidate_name
from tunestream.export.card import public_name, stand_in_for_base
from tunestream.report.html import bar_plots
from tunestream.report.html.confusion import confusion_plot
from tunestream.report.html.figure import Figure
from tunestream.report.html.front_plots import front_plots
from tunestream.report.html.model_plots import model_plots
from tunestream.report.html.run_axis import RunAxis
from tunestream.report.html.training_plots import TITLES, training_plots
from tunestream.report.html.trial_plots import TrialPlots, kind_of
from tunestream.store.result import (
    Result,
    conclusion_of,
    description_of,
    front_table,
    models_of,
    ranked_trials,
    ranking_of,
    stored_params,
)
from tunestream.tasks import task_named
from tunestream.verdict import importance, tables
from tunestream.verdict.advice import advice_of
from tunestream.verdict.sentence import choice_of_model, interval, verdict_of

Cell = tuple[str, float | None]
"""Its text, and the number to sort it by, if it has one."""

_FOLDERS = re.compile(r"""(?<![^\s'"(=])(/|[A-Z]:\\)([^'"/\\:,]+[/\\]+)+""")
"""The folders of an absolute path in an error message."""


def describe(result: Result) -> tuple[dict[str, Any], dict[str, Figure]]:
    importances = importance.importances(result)
    plots = TrialPlots(result)
    figures, parameters = _figures(result, plots, importances)
    required = plots.required()
    figures |= {f"required-{index}": plot for index, plot in enumerate(required.values())}
    fronts = front_plots(result)
    figures |= {f"front-{index}": plot for index, plot in enumerate(fronts.values())}
    outcome, verdict = verdict_of(result)
    described, conclusion, code = description_of(result), conclusion_of(result), ""
    if described and conclusion.verdict and result.path and (result.path / "best").is_dir():
        is_multimodal = described.setup.multimodal  # Only then do the lines name the base model.
        base = stand_in_for_base(described) if is_multimodal else None
        code = task_named(described.variant).loading_code(described, "best", base=base)
    page = {
        "name": result.path.name if result.path else "study",
        "status": result.status,
        "facts": _facts(result),
        "metric": wording.metric_name(result.metric),
        "better": ranking_of(result).better,
        "outcome": outcome,
        "verdict": verdict,
        "cards": _cards(result),
        "models": tables.models(result),
        "choice": choice_of_model(result),
        "gain": _gain(result),
        "advice": advice_of(result),
        "findings": importance.mixture_findings(result),
        "notes": _notes(result),
        "recipe": (recipe := tables.recipe(result)),
        "fixed": [f"{row[0]}={row[-1]}" for row in tables.recipe(result, fixed=True) if row not in recipe],
        "gains": tables.gains(result),
        "choices": tables.choices(result),
        "suspects": tables.suspects(result),
        "suspect_rows": _suspect_rows(result),
        "confirmations": tables.confirmations(result),
        "sources": tables.sources(result),
        "source_split": tables.by_source(result)[0],
        "samples": conclusion.samples,
        "worst": conclusion.worst,
        "fields": [
            [wording.printable(name), wording.share(part)] for name, part in conclusion.fields.items()
        ],
        "best_rewarded": conclusion.best_rewarded,
        "series": [
            (figure, TITLES.get(name) or wording.metric_name(name))
            for figure in figures
            if (name := figure.removeprefix("training-")) != figure
        ],
        "score": wording.score,
        "parameters": parameters,
        "required": [(f"required-{index}", title) for index, title in enumerate(required)],
        "fronts": [(f"front-{index}", title) for index, title in enumerate(fronts)],
        "front": front_table(result),
        "importances_note": importance.importances_note(result, importances),
        "classes": tables.classes(report) if (report := conclusion.classes) else [],
        "mistakes": tables.mistakes(report) if report else [],
        "thumbnails": [mistake.thumbnail for mistake in report.mistakes] if report else [],
        "class_split": report.split if report else "",
        "time": _time_note(result),
        "trials": _trial_table(result),
        "code": code,
        "versions": described.versions if described else {},
    }
    return page, figures


def _figures(
    result: Result, plots: TrialPlots, importances: dict[str, float]
) -> tuple[dict[str, Figure], list[tuple[str, str]]]:
    """Also the id and title of each parameter's plot, the most important first."""
    if not result.segments:
        return {}, []
    by_title = sorted(
        plots.parameters().items(),
        key=lambda item: -importances.get(item[0], importances.get(item[0].partition(": ")[0], 0)),
    )
    figures = {
        "budget": plots.against_budget(),
        "curves": plots.curves() if result.steps > 1 else None,
        **training_plots(result),
        **model_plots(result),
        "confusion": confusion_plot(report) if (report := conclusion_of(result).classes) else None,
        "importance": bar_plots.importances(importances),
        "mixture": bar_plots.mixture(result),
        "sources": bar_plots.by_source(result),
        "time": bar_plots.time_spent(result),
    } | {f"parameter-{index}": plot for index, (_, plot) in enumerate(by_title)}
    titles = [(f"parameter-{index}", title) for index, (title, _) in enumerate(by_title)]
    return {name: plot for name, plot in figures.items() if plot}, titles


def _facts(result: Result) -> list[str]:
    facts = []
    if described := description_of(result):
        setup = described.setup
        start = f" from the adapter {public_name(setup.adapter)}" if setup.adapter else ""
        names = [model.name for model in described.models] or [public_name(setup.model) + start]
        facts += [", ".join(names), f"{described.task} with {setup.method}"]
        facts.append(f"{wording.length(setup.length, described.known_epoch)} a full run")
    elif result.steps:
        facts.append(f"{wording.counted(result.steps, 'step')} a run")
    states = Counter(trial.state for trial in result.trials if trial.segments)
    counts = ", ".join(
        f"{states[state]:,} {state}" for state in ("finished", "diverged", "failed") if states[state]
    )
    facts += [f"budget {result.budget}"] if result.budget else []
    facts.append(wording.counted(len(result.trials), "trial") + (f" ({counts})" if counts else ""))
    return facts + ([wording.duration(result.seconds)] if result.seconds else [])


def _cards(result: Result) -> list[dict[str, Any]]:
    """A model's first score is the one that the verdict rests on."""
    head, *rows = tables.scores(result) or [[""]]
    rows.sort(key=lambda row: not row[0].startswith("test "))
    return [
        {"name": name, "about": _about(result, name), "scores": [(row[0], row[column]) for row in rows]}
        for column, name in enumerate(head[1:], 1)
    ]


def _about(result: Result, name: str) -> str:
    models = models_of(result)
    if name == "base":
        described = description_of(result)
        start = "the given adapter" if described and described.setup.adapter else "untrained"
        start = f"{models[0].name}, {start}" if models else start
        return f"the {guess}" if (guess := tables.guess_name(result)) else start
    length = tables.trained_length(result, "best" if name == "best" else "default")
    model = f"{candidate_name(result[name].params)}, " if models else ""
    return f"{model}trial {result[name].trial}" + ("" if length == "-" else f", {length}")


def _gain(result: Result) -> dict[str, Any] | None:
    """With the places of zero, the bounds and the value on a ruler from 0 to 100."""
    conclusion = conclusion_of(result)
    if not (gain := conclusion.gain) or conclusion.outcome == "default":
        return None
    marks = {"zero": 0.0, "value": gain.value, "low": gain.low, "high": gain.high}
    known = {name: mark for name, mark in marks.items() if mark is not None}
    low, high = min(known.values()), max(known.values())
    ruler = {name: round(4 + 92 * (mark - low) / (high - low or 1), 1) for name, mark in known.items()}
    text = ("+" if gain.value > 0 else "") + wording.score(gain.value, 2)
    return {"value": text, "interval": interval(gain), "ruler": ruler if len(known) == 4 else None}


def _notes(result: Result) -> list[str]:
    notes, described, conclusion = [], description_of(result), conclusion_of(result)
    if described and conclusion.verdict:
        setup = described.setup
        chosen = (
            f"Trials were compared on {wording.counted(setup.validation_examples, 'validation example')}."
        )
        tested = f" The {wording.counted(setup.test_examples, 'test example')} had no part in the choice."
        notes.append(chosen + (tested if setup.test_examples else ""))
    notes += filter(None, [tables.final_note(result)])
    if not described and result.best and result.best.test is None:
        notes.append(
            "These are the values that the objective returned. They chose the winner, so they flatter it."
        )
    return notes


def _suspect_rows(result: Result) -> dict[str, str]:
    """Each source's, as a list of numbers."""
    rows = sorted((row.source, row.row) for row in conclusion_of(result).suspect_rows)
    return {
        source: ", ".join(str(row) for _, row in own) for source, own in groupby(rows, lambda row: row[0])
    }


def _time_note(result: Result) -> str:
    note = f"{wording.duration(result.seconds or 0)} in all"
    if sum(segment.seconds for segment in result.segments) > 1.05 * (result.seconds or 0):
        note += "; the bars add up the workers' time"
    if result.tokens and result.train_seconds:
        speed = result.tokens / result.train_seconds
        note += f". Trials trained on {wording.amount(result.tokens)} tokens, at {speed:,.0f} a second"
    return f"{note}."


def _trial_table(result: Result) -> dict[str, Any]:
    names = importance.searched(result)
    columns = [(name, source) for name in names for source in result.space[name].get("mixture", [None])]
    stored, x = stored_params(result), RunAxis.of(result)
    rows = []
    for trial in ranked_trials(result):
        seconds = sum(segment.seconds for segment in trial.segments)
        cells: list[Cell] = [
            (str(trial.step) if x.title == "step" else f"{x.at(trial.step):.3g}", trial.step),
            (wording.score(trial.value), trial.value),
            *(_parameter_cell(stored[trial.number], *column) for column in columns),
            (wording.duration(seconds), round(seconds, 4)),
        ]
        kind = kind_of(result, trial) if trial.segments else "started"
        cause = _FOLDERS.sub("", wording.error_line(trial.cause)[:200])
        rows.append({"number": trial.number, "kind": kind, "cause": cause, "cells": cells})
    titles = [name if source is None else f"{name}: {source}" for name, source in columns]
    return {
        "head": ["trial", "state", x.title, wording.metric_name(result.metric), *titles, "time"],
        "rows": rows,
    }


def _parameter_cell(params: dict[str, Any], name: str, source: str | None) -> Cell:
    if name not in params:
        return "-", None
    if source is not None:
        return wording.share(params[name][source]), params[name][source]
    value = params[name]
    return wording.setting(value), value if type(value) in (int, float) else None
