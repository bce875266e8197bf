"""The small tables that the summary, the model card and the report share. The first row is the head."""

from typing import Any

import numpy as np

from tunestream import wording
from tunestream.store.models import table as models_table
from tunestream.store.records import MODELS, ClassReport, Conclusion, ModelName, SourceUse
from tunestream.store.result import (
    Result,
    TrialResult,
    conclusion_of,
    description_of,
    models_of,
    ranking_of,
    scores_of,
    stored_params,
)
from tunestream.store.trial_result import search_curve
from tunestream.verdict import importance

Table = list[list[str]]


def scores(result: Result) -> Table:
    """Base, default and best side by side."""
    models = {name: scores_of(result, name) for name in MODELS if result[name]}
    if "base" in models and models["base"].validation is None:
        del models["base"]
    table, metric = [["", *models]], wording.metric_name(result.metric)
    for split in ("validation", "test"):
        values = {name: getattr(model, split) for name, model in models.items()}
        if any(value is not None for value in values.values()):
            label = f"{split} {metric}" if description_of(result) or conclusion_of(result).verdict else metric
            table.append([label, *(_score(result, name, value) for name, value in values.items())])
    split = "validation" if scores_of(result, "best").test is None else "test"
    for other in (name for name in scores_of(result, "best").metrics if name != result.metric):
        values = {name: model.metrics.get(other) for name, model in models.items()}
        table.append([f"{split} {wording.metric_name(other)}", *map(wording.score, values.values())])
    if guard := conclusion_of(result).guard:
        table.append(["guard loss", *(wording.score(getattr(guard, name)) for name in models)])
    for required in ranking_of(result).describe_require() if len(table) > 1 else ():
        records = [_records(result, name) for name in models]
        table.append([wording.printable(required), *(wording.setting(r.get(required, "-")) for r in records)])
    return table if len(table) > 1 else []


def _records(result: Result, model: ModelName) -> dict[str, Any]:
    """The default's are those of its one run, as its scores are."""
    if model == "base":
        return {}
    trial: TrialResult = result.trials[result[model].trial]
    ended = (done.records for done in trial.segments if done.state == "finished" and model == "default")
    return trial.records | next(ended, {}) if description_of(result) else trial.records


def guess_name(result: Result) -> str | None:
    """Of the constant guess, where one stands for the base model."""
    described = description_of(result)
    return described.setup.baseline if described and described.setup.majority_baseline else None


def base_name(result: Result) -> str:
    return f"the {guess_name(result) or 'base model'}"


def place(result: Result, step: int) -> str:
    """How far into a run `step` lies: in epochs or tokens where the study knows them."""
    if not (described := description_of(result)):
        return f"step {step}"
    return wording.length(described.setup.length * step / result.steps, described.known_epoch)


def final_note(result: Result) -> str:
    """A sentence on `final_length`, if the study has one."""
    if not ((final := conclusion_of(result).final) and (described := description_of(result))):
        return ""
    length = wording.length(final.length, described.known_epoch)
    return f"The default and the best were trained again for {length}."


def titled(result: Result, table: Table) -> Table:
    """With a head that says what the base scores are of."""
    titles = {"base": guess_name(result) or "base"}
    return [[titles.get(cell, cell) for cell in table[0]], *table[1:]] if table else []


def trained_length(result: Result, model: ModelName) -> str:
    """How long the model's kept checkpoint was trained."""
    described, epochs = description_of(result), scores_of(result, model).epochs
    if not described or not epochs:
        return "-"
    return wording.length(epochs * described.setup.epoch_tokens, described.known_epoch)


def _score(result: Result, model: ModelName, value: float | None) -> str:
    if value is None and "trial" in result[model]:
        state = result.trials[result[model].trial].state
        return state if state in ("diverged", "failed") else "-"
    return wording.score(value)


def by_source(result: Result) -> tuple[str, dict[str, dict[str, float]]]:
    """The split, which is the test set where there is one, and each model's scores on its sources."""
    split = "test" if scores_of(result, "best").test_by_source else "validation"
    found: dict[str, Any] = {name: getattr(scores_of(result, name), f"{split}_by_source") for name in MODELS}
    if not found["best"]:  # Before the verdict, the trials' own records have them.
        for name in ("default", "best"):
            trial = result[name] and result.trials[result[name].trial]
            if trial and trial.state == "finished" and description_of(result):
                found[name] = trial.records.get("by_source")
    return split, {name: values for name, values in found.items() if values}


def recipe(result: Result, *, fixed: bool = False) -> Table:
    """The winning values beside the default's. A mixture has a row for each source."""
    if not result.best:
        return []
    params = stored_params(result)
    numbers = {name: result[name].trial for name in MODELS[1:] if result[name]}
    if numbers.get("default") == numbers["best"] and result.default.value == result.best.value:
        del numbers["default"]
    columns = [params[number] for number in numbers.values()]
    table = [["", *numbers]]
    if description_of(result):
        table.append(["length", *(trained_length(result, name) for name in numbers)])
    searched = importance.searched(result)
    differing = [n for n in result.space if n in searched or columns[0].get(n) != columns[-1].get(n)]
    for name in list(result.space) if fixed else differing or list(result.space):
        if sources := result.space[name].get("mixture"):
            for source in sources:
                shares = (wording.share(c[name][source]) if name in c else "-" for c in columns)
                table.append([wording.printable(f"{name}: {source}"), *shares])
        elif any(name in column for column in columns):
            values = (wording.setting(column[name]) if name in column else "-" for column in columns)
            table.append([wording.printable(name), *values])
    return table if len(table) > 1 else []


def changes_model(result: Result) -> bool:
    return bool(models_of(result)) and result.best.params.get("model") != result.default.params.get("model")


def tuned(result: Result, conclusion: Conclusion) -> str:
    """What `tuning_gain` is the gain of, and where the winner was compared before it trained on."""
    is_early = conclusion.length_gain and conclusion.length_gain.value and not conclusion.trained_on
    at = f", compared at {place(result, result.steps)}" if is_early else ""
    return f"{'model and ' * changes_model(result)}settings{at}"


def gains(result: Result) -> Table:
    """Where the winner's lead over the base model comes from, unless it is all the default's."""
    conclusion, described = conclusion_of(result), description_of(result)
    if not (described and conclusion.length_gain and conclusion.tuning_gain):
        return []
    if conclusion.outcome == "default":
        return []
    longer = "training longer"
    if conclusion.trained_on and conclusion.length_gain.value and (epochs := conclusion.trained_on.epochs):
        length = wording.length(epochs * described.setup.epoch_tokens, described.known_epoch)
        longer = f"training the default on, to {length}"
    elif conclusion.length_gain.value:
        longer = "training the winner on"
    rows = [
        (f"training at all, over {base_name(result)}", conclusion.training_gain),
        (longer, conclusion.length_gain),
        (f"the {tuned(result, conclusion)}", conclusion.tuning_gain),
    ]
    return [
        [f"gain in test {wording.metric_name(result.metric)}", "value", "95% from", "to"],
        *([title, *(wording.score(x, 2) for x in (g.value, g.low, g.high))] for title, g in rows if g),
    ]


def choices(result: Result) -> Table:
    """Each trial of fine-tuning against the furthest earlier one that differs from it in one value."""
    scored = [t for t in result.trials if t.value is not None] if description_of(result) else []
    rows = []
    for index, trial in enumerate(scored):
        twins = [
            (other, names[0])
            for other in scored[:index]
            for names in [[name for name, value in trial.params.items() if other.params.get(name) != value]]
            if len(names) == 1 and names != ["mixture"]
        ]
        if twins:
            twin, name = max(twins, key=lambda pair: pair[0].step)
            was, now = (wording.setting(each.params.get(name, "-")) for each in (twin, trial))
            if lead := _lead(result, trial, twin):
                rows.append(
                    [wording.printable(f"{name} {was} to {now}"), f"{twin.number}, {trial.number}", *lead]
                )
    return [["change", "trials", "compared at", "gain"], *rows] if rows else []


def _lead(result: Result, trial: TrialResult, rival: TrialResult) -> list[str]:
    """Where two trials compare, and the first's gain there. One that stopped early would gain no more."""
    ours, theirs = (dict(ranking_of(result).losses(search_curve(each))) for each in (trial, rival))
    if not (going := [each.step for each in (trial, rival) if not each.cause]):
        return ["their best lengths", wording.score(theirs[max(theirs)] - ours[max(ours)], 2)]
    step = min(going)
    own, other = (curve.get(min(step, max(curve))) for curve in (ours, theirs))
    return [] if own is None or other is None else [place(result, step), wording.score(other - own, 2)]


def suspects(result: Result) -> Table:
    rows = [
        [
            wording.printable(row.source),
            str(row.row),
            row.prompt.strip(),
            str(row.reference).strip(),
            f"{row.score:.2f}",
        ]
        for row in conclusion_of(result).suspect_rows
        if row.prompt is not None
    ]
    return [["source", "row", "prompt", "answer", "score"], *rows] if rows else []


def models(result: Result) -> Table:
    return models_table(models_of(result), result.metric)


def confirmations(result: Result) -> Table:
    confirm = conclusion_of(result).confirm
    rows = [
        [
            str(run.seed),
            *("diverged" if value is None else wording.score(value) for value in (run.default, run.best)),
            wording.score(run.gain, 2),
        ]
        for run in (confirm.runs if confirm else [])
    ]
    return [["seed", "default", "best", "gain"], *rows] if rows else []


def classes(report: ClassReport) -> Table:
    """Each class's scores, the lowest F1 first."""
    cells, totals, rows = report.cells, np.zeros((2, len(report.labels)), int), []
    for cell, count in cells.items():
        totals[(0, 1), cell] += count
    for number, label in enumerate(report.labels):
        right, (true, said) = cells.get((number, number), 0), totals[:, number]
        if true or said:
            shares = (wording.share(right / count) if count else "-" for count in (said, true))
            f1 = 2 * right / (true + said)
            rows.append((f1, [wording.printable(label), f"{true:,}", *shares, f"{f1:.2f}"]))
    return [["class", "examples", "precision", "recall", "F1"], *(row for _, row in sorted(rows))]


def mistakes(report: ClassReport) -> Table:
    rows = [
        [*map(wording.printable, (m.text, m.label, m.predicted)), wording.share(m.confidence)]
        for m in report.mistakes
    ]
    kind = "image" if rows and report.mistakes[0].thumbnail else "text"
    return [[kind, "label", "predicted", "confidence"], *rows] if rows else []


def effort(result: Result) -> str:
    parts = [wording.counted(len(result.trials), "trial")]
    if result.tokens:
        parts.append(f"{wording.amount(result.tokens)} tokens")
    if result.seconds:
        parts.append(wording.duration(result.seconds))
    return ", ".join(parts)


def source_uses(result: Result) -> list[SourceUse]:
    described = description_of(result)
    return conclusion_of(result).sources or (described.sources if described else [])


def sources(result: Result) -> Table:
    """The share and the passes are those of the winner's run."""
    rows = []
    for source in source_uses(result):
        about = "" if source.exact else "about " if source.sized else "over "
        sizes = (
            about + (wording.amount(size) if about else f"{size:,}")
            for size in (source.examples, source.tokens)
        )
        share, passes = source.share, source.passes
        rows.append(
            [
                wording.printable(source.name),
                {"data": "training"}.get(source.role, source.role),
                wording.printable(source.shape),
                *sizes,
                "" if share is None else wording.share(share),
                "" if passes is None else f"{passes:.2g}" if passes < 10 else f"{passes:,.0f}",
            ]
        )
    return [["source", "role", "shape", "examples", "tokens", "share", "passes"], *rows] if rows else []
