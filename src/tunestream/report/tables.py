"""The small tables that the summary, the model card and the report share. The first row is the head."""

from typing import Any

from tunestream.report import importance, wording
from tunestream.store.result import Result

Table = list[list[str]]
MODELS = ("base", "default", "best")


def scores(result: Result) -> Table:
    """Base, default and best side by side."""
    models = {name: result[name] for name in MODELS if result[name]}
    if "base" in models and models["base"].get("validation") is None:
        del models["base"]
    table, metric = [["", *models]], wording.metric_name(result.metric)
    for split in ("validation", "test"):
        if any(entry.get(split) is not None for entry in models.values()):
            label = f"{split} {metric}" if result.get("task") else metric
            table.append([label, *(_score(result, entry, split) for entry in models.values())])
    if guard := result.get("guard"):
        table.append(["guard loss", *(wording.score(guard.get(name)) for name in models)])
    return table if len(table) > 1 else []


def _score(result: Result, entry: dict[str, Any], split: str) -> str:
    if entry.get(split) is None and "trial" in entry:
        state = result.trials[entry["trial"]].state
        return state if state in ("diverged", "failed") else "-"
    return wording.score(entry.get(split))


def by_source(result: Result) -> tuple[str, dict[str, dict[str, float]]]:
    """The split, which is the test set where there is one, and each model's scores on its sources."""
    split = "test" if (result.best or {}).get("test_by_source") else "validation"
    found = {name: (result[name] or {}).get(f"{split}_by_source") for name in MODELS}
    if not found["best"]:  # Before the verdict, the trials' own records have them.
        for name in ("default", "best"):
            trial = result[name] and result.trials[result[name].trial]
            if trial and trial.state == "finished" and result.get("task"):
                found[name] = trial.records.get("by_source")
    return split, {name: values for name, values in found.items() if values}


def recipe(result: Result, *, fixed: bool = False) -> Table:
    """The winning values beside the default's. A mixture has a row for each source."""
    if not result.best:
        return []
    params = importance.stored_params(result)
    numbers = {name: result[name].trial for name in ("default", "best") if result[name]}
    if numbers.get("default") == numbers["best"]:
        del numbers["default"]
    columns = [params[number] for number in numbers.values()]
    table = [["", *numbers]]
    for name in list(result.space) if fixed else importance.searched(result) or list(result.space):
        if sources := result.space[name].get("mixture"):
            for source in sources:
                shares = (wording.share(c[name][source]) if name in c else "-" for c in columns)
                table.append([wording.printable(f"{name}: {source}"), *shares])
        elif any(name in column for column in columns):
            values = (wording.setting(column[name]) if name in column else "-" for column in columns)
            table.append([wording.printable(name), *values])
    return table if len(table) > 1 else []


def confirmations(result: Result) -> Table:
    runs = (result.get("confirm") or {}).get("runs", [])
    rows = [
        [
            str(run["seed"]),
            *("diverged" if run[name] is None else wording.score(run[name]) for name in ("default", "best")),
            wording.score(run["gain"], 2),
        ]
        for run in runs
    ]
    return [["seed", "default", "best", "gain"], *rows] if rows else []


def effort(result: Result) -> str:
    parts = [wording.counted(len(result.trials), "trial")]
    if result.tokens:
        parts.append(f"{wording.amount(result.tokens)} tokens")
    if result.seconds:
        parts.append(wording.duration(result.seconds))
    return ", ".join(parts)


def sources(result: Result) -> Table:
    """The share and the passes are those of the winner's run."""
    rows = []
    for source in result.get("sources") or []:
        about = "" if source.get("exact", True) else "about " if source.get("sized", True) else "over "
        sizes = (
            about + (wording.amount(source[key]) if about else f"{source[key]:,}")
            for key in ("examples", "tokens")
        )
        share, passes = source.get("share"), source.get("passes")
        rows.append(
            [
                wording.printable(source["name"]),
                {"data": "training"}.get(source["role"], source["role"]),
                wording.printable(source["shape"]),
                *sizes,
                "" if share is None else wording.share(share),
                "" if passes is None else f"{passes:.2g}" if passes < 10 else f"{passes:,.0f}",
            ]
        )
    return [["source", "role", "shape", "examples", "tokens", "share", "passes"], *rows] if rows else []
