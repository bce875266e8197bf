"""What `eval` and `compare` print, as text or as JSON, and the file of predictions."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import orjson
from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text

from tunestream import wording
from tunestream.config.source import Source
from tunestream.errors import InputError
from tunestream.inference.cases import count_examples
from tunestream.inference.evaluation import Evaluation
from tunestream.inference.recipes import recipe_differences
from tunestream.inference.stored_study import StoredStudy
from tunestream.store.disk import write_whole
from tunestream.store.records import Gain
from tunestream.verdict.sentence import interval


def print_evaluation(found: Evaluation, as_json: bool) -> None:
    [study], base = found.studies, found.rival
    if not as_json:
        _print_scores(
            found,
            study.setup.baseline if base and base.is_guess else "base",
            "tuned" if study.is_study else study.name,
        )
        print(f"\nOn {_examples(found)}.")
        return
    by_metric = {name: scores.by_source() for name, scores in found.best.scores.items()}
    _print_json(
        metrics=found.best.values,
        base=base and base.values,
        gain={name: asdict(gain) for name, gain in found.gains.items()},
        by_source={name: {m: by_metric[m][name] for m in by_metric} for name in _sources(found)},
        examples=count_examples(found.cases),
        trained_examples=found.trained_examples,
        base_model=None if (base and base.is_guess) or not study.is_study else study.base_name,
        **_fields(found, "base_fields", "fields"),
    )


def check_destination(
    file: Path, study: StoredStudy, sources: Sequence[Source], flag: str, suffixes: Sequence[str]
) -> None:
    """Of the predictions, before the work, which may take long."""
    stored = [source.get("path") for source in study.sources("data", "validation", "test")]
    real, paths = file.resolve(), filter(None, [*stored, *(source.path for source in sources)])
    if any(real.is_relative_to(Path(path).resolve()) or real.match(path) for path in paths):
        raise InputError(f"{flag}: {file} is, or would become, part of the data. Name another file.")
    is_the_studys = real == study.path.resolve() / "result.json" or real.is_relative_to(study.best.resolve())
    with suppress(OSError):
        if file.suffix.lower() in suffixes and not is_the_studys and not file.is_dir():
            file.parent.mkdir(parents=True, exist_ok=True)
            return TemporaryFile(dir=file.parent).close()
    names = " or ".join(f"predictions{suffix}" for suffix in suffixes if suffix != ".json")
    raise InputError(f"{flag}: cannot write {file}. Name a new file, such as {names}.")


def write_predictions(found: Evaluation, file: Path) -> None:
    places = [{"source": case.source, "row": case.row} for case in found.cases for _ in case.examples[0]]
    by_metric, lines = {metric: each.by_example() for metric, each in found.best.scores.items()}, []
    for index, prediction in enumerate(found.best.predictions):
        scores = {metric: values[index] for metric, values in by_metric.items()}
        line = places[index] | prediction | {"score": scores[found.metrics[0].label], "scores": scores}
        if found.rival and found.rival.predictions:
            line["base_answer"] = found.rival.predictions[index]["answer"]
        lines.append(orjson.dumps(line) + b"\n")
    write_whole(file, b"".join(lines))


def print_comparison(found: Evaluation, as_json: bool) -> None:
    assert found.rival
    (a, b), metric, differences = found.studies, found.metrics[0], recipe_differences(*found.studies)
    gain = found.gains[metric.label]
    if not as_json:
        _print_scores(found, a.name, b.name)
        rows = [[key, *map(wording.setting, pair)] for key, pair in differences.items()]
        _print_table(["what differed", a.name, b.name], rows or [["nothing"]], "left")
        verdict = _verdict(a.name, b.name, wording.metric_name(metric.label), gain)
        print(f"\n{verdict}, on {_examples(found)}.")
        return
    _print_json(
        metric=metric.label,
        direction=metric.direction,
        gain=asdict(gain),
        a={"study": str(a.path), "value": found.rival.values[metric.label], "metrics": found.rival.values},
        b={"study": str(b.path), "value": found.best.values[metric.label], "metrics": found.best.values},
        gains={name: asdict(each) for name, each in found.gains.items()},
        on="test" if found.on_test_set else "data",
        examples=count_examples(found.cases),
        differences={key: {"a": ours, "b": theirs} for key, (ours, theirs) in differences.items()},
        warnings=found.warnings,
        **_fields(found, "a_fields", "b_fields"),
    )


def _verdict(a: str, b: str, metric: str, gain: Gain) -> str:
    if gain.value == 0:
        return f"The two are equal in {metric}"
    if gain.value < 0:
        a, b, gain = b, a, Gain(-gain.value, gain.high and -gain.high, gain.low and -gain.low)
    lead = f"{b} is better: it beats {a}" if gain.is_real else f"The difference is within noise: {b} leads"
    return f"{lead} by {wording.score(gain.value, 2)} in {metric} ({interval(gain)})"


def _sources(found: Evaluation) -> list[str]:
    return list(dict.fromkeys(case.source for case in found.cases))


def _examples(found: Evaluation) -> str:
    if found.on_test_set:
        return f"{wording.counted(count_examples(found.cases), 'test example')} that both hold out"
    names = wording.printable(wording.listed(_sources(found)))
    return f"{wording.counted(count_examples(found.cases), 'example')} of {names}"


def _print_scores(found: Evaluation, rival: str, best: str) -> None:
    rows, sources = [], _sources(found)
    for metric in found.metrics:
        models = [model.scores[metric.label] for model in (found.rival, found.best) if model]
        title = wording.metric_name(metric.label) + " (lower is better)" * (metric.direction == "minimize")
        rows.append([title, *(wording.score(scores.value) for scores in models)])
        if gain := found.gains.get(metric.label):
            value, low, high = (wording.score(each, 2) for each in (gain.value, gain.low, gain.high))
            rows[-1] += [value, "-" if gain.low is None else f"{low} to {high}"]
        for name in sources if len(sources) > 1 else ():
            rows.append([f"  {name}", *(wording.score(scores.by_source()[name]) for scores in models)])
    _print_table(["", rival, best, "gain", "95% interval"] if found.rival else ["", best], rows, "right")
    if fields := _fields(found, rival, best):
        names = dict.fromkeys(name for each in reversed(fields.values()) for name in each)
        rows = [
            [n, *(wording.share(each[n]) if n in each else "-" for each in fields.values())] for n in names
        ]
        _print_table(["field", *fields], rows, "right")


def _fields(found: Evaluation, rival: str, best: str) -> dict[str, dict[str, float]]:
    """By the model's name, how often each field is right."""
    return {
        name: each.fields for name, each in ((rival, found.rival), (best, found.best)) if each and each.fields
    }


def _print_table(head: list[str], rows: list[list[str]], justify: JustifyMethod) -> None:
    columns = [Column(Text(title), justify=justify, overflow="fold") for title in head[1:]]
    table = Table(head[0], *columns, box=None, pad_edge=False, padding=(0, 0, 0, 3), header_style="dim")
    for row in rows:
        table.add_row(*(Text(wording.printable(cell)) for cell in row))
    print()
    Console(width=None if sys.stdout.isatty() else 1000, force_jupyter=False).print(table)


def _print_json(**values: Any) -> None:
    """In ASCII, which every terminal takes, and with null for a score that is not finite."""
    print(json.dumps(orjson.loads(orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)), indent=2))
