"""`eval`: a study's model beside its base model, on new data."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.errors import InputError
from tunestream.inference.reading import Rows, StudyReader
from tunestream.inference.splits import Splits
from tunestream.inference.stored_study import StoredStudy
from tunestream.search.ranking import Ranking
from tunestream.store.disk import write_whole
from tunestream.store.records import Gain
from tunestream.text.examples import ExampleKind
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
            "base_model": None if self.study.has_majority_baseline else self.study.base_name,
        }

    def predictions(self) -> Iterator[dict[str, Any]]:
        from tunestream.train.generation import reference_text

        for rows in self.rows:
            name, examples = rows.source.name, rows.all()
            numbers = [rows.numbers[place] for place, found in rows.examples.items() for _ in found]
            scores = {metric: found.by_example(name).tolist() for metric, found in self.best.scores.items()}
            for index, answer in enumerate(self.best.answers[name]):
                line = {"source": name, "row": numbers[index], "prompt": answer.prompt}
                line |= {"reference": answer.reference, "answer": answer.text}
                line |= {"score": scores[self.metrics[0].label][index]}
                line |= {"scores": {metric: values[index] for metric, values in scores.items()}}
                if rejected := examples[index].rejected:
                    line["rejected"] = reference_text(
                        self.study.tokenizer, replace(examples[index], tokens=rejected)
                    )
                if self.best.confidence:
                    line["confidence"] = self.best.confidence[name][index]
                if self.base and self.base.answers and not self.study.has_majority_baseline:
                    line["base_answer"] = self.base.answers[name][index].text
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
    usual = study.task.metrics if study.task.classifies() else ["loss"]
    metrics = list(
        {m.label: m for m in map(study.metric_named, [*(names or study.usable_metric()), *usual])}.values()
    )
    if predictions:
        _check_destination(predictions, study, sources)
    reader = StudyReader(study, study.task.reads, study.setup.max_length)
    try:
        found = [reader.read_new(source) for source in sources]
    except InputError as error:
        if study.task.reads != ExampleKind.PREFERENCE or "preference_accuracy" in names:
            raise
        reader, found = _read_without_pairs(study, sources, error)
        metrics = [metric for metric in metrics if metric.name != "preference_accuracy"]
    examples = [example for rows in found for example in rows.all()]
    groups = Splits(reader).trained(examples)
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
    scorer = Scorer(reader, held_out, metrics)
    base = scorer.base()
    best = scorer.best(base, answers=bool(predictions))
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


def _read_without_pairs(
    study: StoredStudy, sources: Sequence[Source], as_pairs: InputError
) -> tuple[StudyReader, list[Rows]]:
    reader = StudyReader(study, ExampleKind.COMPLETION, study.setup.max_length)
    try:
        found = [reader.read_new(source) for source in sources]
    except InputError:
        raise as_pairs from None
    logger.info("Not all of the data holds pairs of answers, so preferences are not scored.")
    return reader, found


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
