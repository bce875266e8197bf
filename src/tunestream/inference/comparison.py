"""`compare`: two studies' models on the same rows."""

import logging
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from tunestream import wording
from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.errors import InputError
from tunestream.inference.evaluation import all_trained
from tunestream.inference.overlap import trained_groups
from tunestream.inference.pairing import Pair, Paired, pairs_of
from tunestream.inference.reading import StudyReader
from tunestream.inference.recipes import recipe_differences
from tunestream.inference.stored_study import StoredStudy
from tunestream.inference.test_sets import TestSet
from tunestream.search.ranking import Ranking
from tunestream.store.records import Gain
from tunestream.verdict.bootstrap import paired_gain

logger = logging.getLogger("tunestream")

_BY_TOKEN = ("loss", "perplexity", "token_accuracy")
_MOST_HELD_OUT = 2000
"""Of each source. A study scores a part of a large group, and so does this."""


@dataclass(frozen=True)
class Comparison:
    studies: tuple[StoredStudy, StoredStudy]
    metrics: list[Metric]
    """The first decides."""
    values: list[dict[str, float]]
    gains: dict[str, Gain]
    examples: dict[str, int]
    """By source."""
    on_test_set: bool
    differences: dict[str, tuple[Any, Any]]
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        metric = self.metrics[0]
        return {
            "metric": metric.label,
            "direction": metric.direction,
            "gain": asdict(self.gains[metric.label]),
            **{
                key: {"study": str(study.path), "value": values[metric.label], "metrics": values}
                for key, study, values in zip("ab", self.studies, self.values, strict=True)
            },
            "gains": {name: asdict(gain) for name, gain in self.gains.items()},
            "on": "test" if self.on_test_set else "data",
            "examples": sum(self.examples.values()),
            "differences": {key: {"a": a, "b": b} for key, (a, b) in self.differences.items()},
            "warnings": self.warnings,
        }


def compare(
    a: StoredStudy,
    b: StoredStudy,
    sources: Sequence[Source],
    names: Sequence[str],
    *,
    keep_trained: bool = False,
) -> Comparison:
    """Without `sources`, on the rows that both hold out as their test set."""
    if (task := a.task.general()) is not b.task.general():
        raise InputError(
            f"{a.name} is for {a.task.title} and {b.name} for {b.task.title}, so they share no metric.\n"
            "Score each with `tunestream eval`."
        )
    for study in (a, b):
        study.check_functions()
    metrics, warnings = _metrics(a, b, names), list[str]()
    if any(not metric.is_custom and metric.label not in task.metrics for metric in metrics):
        task = a.task
    max_length = min(a.setup.max_length, b.setup.max_length)
    test_sets = [TestSet(StudyReader(study, task, study.encoder(task, max_length))) for study in (a, b)]

    def warn(message: str) -> None:
        warnings.append(message)
        logger.warning(message)

    if sources:
        found = [[test_set.reader.read_new(source) for test_set in test_sets] for source in sources]
        pairs = {first.source.name: pairs_of(first, second) for first, second in found}
    else:
        pairs, overlaps = _common_test_set(test_sets)
        for message in overlaps:
            warn(message)
    if not (paired := Paired({name: each for name, each in pairs.items() if each})):
        raise _nothing_in_common(test_sets, bool(sources))
    whole = paired
    for side, test_set in enumerate(test_sets):
        each = [pair[side] for source in whole.pairs.values() for pair in source]
        groups = trained_groups(test_set.reader, chain(*each), must_know=not keep_trained)
        if trained := sum(any(example.group in groups for example in examples) for examples in each):
            warn(
                f"{test_set.reader.study.name} was trained on {trained:,} of the {len(whole):,} examples, "
                f"or on their prompts. {'That flatters it' if keep_trained else 'They are left out'}."
            )
            paired = paired if keep_trained else paired.without(groups, side)
    if not paired:
        raise all_trained((a, b))
    for metric in metrics if a.base_name != b.base_name else ():
        if task.formula(metric).needs_base:
            name = wording.metric_name(metric.label)
            warn(f"Each model's {name} is measured against its own base model, and those differ.")
    from tunestream.inference.scoring import Scorer

    scorers = [
        Scorer(s.reader, paired.held_out(i), metrics, [a.facts, b.facts]) for i, s in enumerate(test_sets)
    ]
    scored = [scorer.run(with_base=False)[1] for scorer in scorers]
    gains = {}
    for metric in metrics:
        ours, theirs = (paired.by_pair(scored[side].scores[metric.label], side) for side in (1, 0))
        gains[metric.label] = paired_gain([(ours, theirs)], Ranking(str(metric.direction)), 0)
    sizes = {name: len(each) for name, each in paired.pairs.items()}
    values = [found.values for found in scored]
    return Comparison((a, b), metrics, values, gains, sizes, not sources, recipe_differences(a, b), warnings)


def _metrics(a: StoredStudy, b: StoredStudy, names: Sequence[str]) -> list[Metric]:
    """Unless they are named, the metric that both were tuned for. The loss is always among them."""
    shared = b.usable_metric() if a.metric.label == b.metric.label and not names else []
    wanted = [*(names or shared), *(b.task.reported_metrics() or ["loss"])]
    if "bits_per_byte" in b.task.metrics and a.processor.get_vocab() != b.processor.get_vocab():
        logger.info("The models have different tokenizers, so bits per byte stand for scores by the token.")
        wanted = ["bits_per_byte" if name in _BY_TOKEN else name for name in wanted]
    metrics = [(a if name == a.metric.label != b.metric.label else b).metric_named(name) for name in wanted]
    for study in (a, b):
        for metric in metrics:
            if not metric.is_custom:
                study.metric_named(metric.label)  # Its task may lack it.
    return list({metric.label: metric for metric in metrics}.values())


def _common_test_set(test_sets: list[TestSet]) -> tuple[dict[str, list[Pair]], list[str]]:
    """And a warning for each study whose test rows the other was trained on.

    The rows are those of B's files, which as a rule are the newer, or else of A's.
    """
    common: dict[str, list[Pair]] = {}
    overlaps = []
    for side in (1, 0):
        owner, other, pairs = test_sets[side], test_sets[1 - side], {}
        tests, examples = (test_sets[0].groups, test_sets[1].groups), []
        for rows in owner.rows:
            try:
                same = other.reader.read_same(rows, owner.bytes_to_search(rows.source.name))
            except InputError:  # Its columns are none that the other study can read.
                continue
            found = pairs_of(*((same, rows) if side else (rows, same)), tests)
            pairs[rows.source.name] = found[:: 1 if owner.is_given else len(found) // _MOST_HELD_OUT + 1]
            own = (pair for pair in pairs_of(rows, same) if any(e.group in tests[side] for e in pair[0]))
            examples += [pair[1] for pair in own]
        groups = trained_groups(other.reader, chain(*examples), must_know=False)
        if trained := sum(any(example.group in groups for example in each) for each in examples):
            overlaps.append(
                f"{other.reader.study.name} was trained on {trained:,} of the {len(examples):,} test "
                f"examples of {owner.reader.study.name}. Only what both hold out is compared."
            )
        common = common if any(common.values()) else pairs
    return common, overlaps


def _nothing_in_common(test_sets: list[TestSet], has_data: bool) -> InputError:
    a, b = (test_set.reader.study for test_set in test_sets)
    if has_data:
        return InputError(
            f"No row of the data gives an example to both {a.name} and {b.name}. See the above."
        )
    command = ["tunestream", "compare", *(wording.short_path(study.path) for study in (a, b))]
    fix = f"Compare them on rows that neither was trained on: {shlex.join(command)} --data FILE"
    if faults := [fault for test_set in test_sets for fault in test_set.faults]:
        return InputError(f"The test rows can't be read: {faults[0]}\n{fix}")
    return InputError(f"{a.name} and {b.name} have no test example in common.\n{fix}")
