"""`eval`: a study's model beside its base model, on new data."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.errors import InputError
from tunestream.inference.overlap import trained_groups
from tunestream.inference.reading import Rows, StudyReader
from tunestream.inference.stored_study import StoredStudy
from tunestream.search.ranking import Ranking
from tunestream.store.disk import write_whole
from tunestream.store.records import Gain
from tunestream.train.scores import HeldOut
from tunestream.verdict.bootstrap import paired_gain

if TYPE_CHECKING:
    from tunestream.inference.scoring import Scored

logger = logging.getLogger("tunestream")


@dataclass(frozen=True)
class Evaluation:
    study: StoredStudy
    rows: list[Rows]
    metrics: list[Metric]
    """The first gives each prediction's `score`."""
    best: "Scored"
    base: "Scored | None"
    gains: dict[str, Gain]
    trained_examples: int

    @property
    def examples(self) -> int:
        return sum(len(rows.all()) for rows in self.rows)

    def as_json(self) -> dict[str, Any]:
        by_metric = {name: scores.by_source() for name, scores in self.best.scores.items()}
        names = [rows.source.name for rows in self.rows]
        return {
            "metrics": self.best.values,
            "base": self.base and self.base.values,
            "gain": {name: asdict(gain) for name, gain in self.gains.items()},
            "by_source": {name: {metric: by_metric[metric][name] for metric in by_metric} for name in names},
            "examples": self.examples,
            "trained_examples": self.trained_examples,
            "base_model": None if self.base and self.base.is_guess else self.study.base_name,
        }

    def predictions(self) -> Iterator[dict[str, Any]]:
        places = [
            {"source": rows.source.name, "row": rows.numbers[place]}
            for rows in self.rows
            for place, examples in rows.examples.items()
            for _ in examples
        ]
        by_metric = {metric: found.by_example() for metric, found in self.best.scores.items()}
        for index, prediction in enumerate(self.best.predictions):
            scores = {metric: values[index] for metric, values in by_metric.items()}
            line = places[index] | prediction | {"score": scores[self.metrics[0].label], "scores": scores}
            if self.base and self.base.predictions:
                line["base_answer"] = self.base.predictions[index]["answer"]
            yield line


def evaluate(
    study: StoredStudy,
    sources: Sequence[Source],
    names: Sequence[str],
    predictions: Path | None,
    *,
    keep_trained: bool = False,
) -> Evaluation:
    """Without `names`, in the study's metric. The loss is always among them."""
    study.check_functions()
    usual = study.task.reported_metrics() or ["loss"]
    metrics = list(
        {m.label: m for m in map(study.metric_named, [*(names or study.usable_metric()), *usual])}.values()
    )
    if predictions:
        _check_destination(predictions, study, sources)
    reader, found = _read(study, sources, names)
    if dropped := [m.label for m in metrics if not m.is_custom and m.label not in reader.task.metrics]:
        logger.info(
            f"Not all of the data has rows for {study.task.name}, so {wording.listed(dropped)} is left out."
        )
        metrics = [metric for metric in metrics if metric.label not in dropped]
    examples = [example for rows in found for example in rows.all()]
    groups = trained_groups(reader, examples, must_know=not keep_trained)
    if trained := sum(example.group in groups for example in examples):
        found = found if keep_trained else [kept for rows in found if (kept := rows.without(groups)).examples]
        if not found:
            raise all_trained([study])
        logger.warning(
            f"{trained:,} of these {len(examples):,} examples have a prompt that is in the training data of "
            f"{study.name}. {'That flatters its scores' if keep_trained else 'They are left out'}."
        )
    from tunestream.inference.scoring import Scorer

    held_out = HeldOut(
        {rows.source.name: rows.all() for rows in found}, {rows.source.name: 1.0 for rows in found}
    )
    base, best = Scorer(reader, held_out, metrics).run(with_base=True, predicts=bool(predictions))
    gains = {
        m.label: paired_gain([(best.scores[m.label], base.scores[m.label])], Ranking(str(m.direction)), 0)
        for m in metrics
        if base
    }
    evaluation = Evaluation(study, found, metrics, best, base, gains, trained)
    if predictions:
        write_whole(predictions, b"".join(orjson.dumps(line) + b"\n" for line in evaluation.predictions()))
    return evaluation


def all_trained(studies: Sequence[StoredStudy]) -> InputError:
    return InputError(
        f"Every prompt here is in the training data of {' or '.join(study.name for study in studies)}, so a "
        "score would flatter.\nGive new rows, or add --keep-trained to see the fit to these."
    )


def _read(
    study: StoredStudy, sources: Sequence[Source], names: Sequence[str]
) -> tuple[StudyReader, list[Rows]]:
    """For the study's task, or failing that for its general one, unless that lacks a metric in `names`."""
    own, general, errors = study.task, study.task.general(), []
    needs_own = general is own or set(names) & (own.metrics.keys() - general.metrics.keys())
    for task in [own] if needs_own else [own, general]:
        reader = StudyReader(study, task, study.encoder(task))
        try:
            return reader, [reader.read_new(source) for source in sources]
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _check_destination(file: Path, study: StoredStudy, sources: Sequence[Source]) -> None:
    """Before the work, which may take long."""
    stored = [source.get("path") for source in study.sources("data", "validation", "test")]
    paths = [Path(path) for path in (*stored, *(source.path for source in sources)) if path]
    real = file.resolve()
    if any(real.is_relative_to(path.resolve()) or real.match(str(path)) for path in paths):
        raise InputError(f"--predictions: {file} is, or would become, part of the data. Name another file.")
    if (
        file.suffix not in (".jsonl", ".json")
        or real == (study.path / "result.json").resolve()
        or (real.is_relative_to(study.best.resolve()) or file.is_dir())
    ):
        raise InputError(f"--predictions: got {file}. Name a file of its own, such as predictions.jsonl.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--predictions: cannot make {file.parent}: {error.strerror}.") from None
    if not os.access(file.parent, os.W_OK):
        raise InputError(f"--predictions: cannot write in {file.parent}. Name a file in another folder.")
