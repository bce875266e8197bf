"""`eval` and `compare`: a study's model beside its base model, or beside another study's."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.errors import InputError, TunestreamError
from tunestream.inference.cases import Case, cases_of, common_test_set, count_examples, held_out_of
from tunestream.inference.overlap import trained_groups
from tunestream.inference.reading import StudyReader
from tunestream.inference.stored_study import StoredStudy
from tunestream.search.ranking import Ranking
from tunestream.store.records import Gain
from tunestream.train.scores import HeldOut
from tunestream.verdict.bootstrap import paired_gain

logger = logging.getLogger("tunestream")

_BY_TOKEN = ("loss", "perplexity", "token_accuracy")


class Evaluation:
    """Making one reads the rows and scores the models. Without `sources`, the rows are the test set."""

    def __init__(
        self,
        studies: Sequence[StoredStudy],
        sources: Sequence[Source],
        metrics: Sequence[str],
        keep_trained: bool = False,
        *,
        predicts: bool = False,
    ) -> None:
        self.studies, self.on_test_set = studies, not sources
        self.warnings: list[str] = []
        self.trained_examples = 0
        if len({(task.family(), *task.metrics) for task in (s.task.general() for s in studies)}) > 1:
            tasks = " and ".join(f"{study.name} is for {study.task.title}" for study in studies)
            raise InputError(f"{tasks}, so they share no metric.\nScore each with `tunestream eval`.")
        for study in studies:
            study.check_functions()
        wanted = metrics_of(studies, metrics)
        readers, self.cases = _read(studies, sources, wanted if metrics else [])
        known = (*readers[0].task.metrics, *readers[0].task.reported_metrics(studies[0].facts))
        self.metrics = [m for m in wanted if m.is_custom or m.label in known]
        """The first decides. Rows for a more general task may not give all that were wanted."""
        self._leave_out_trained(keep_trained)
        held_out = [self._checked_examples(side, reader) for side, reader in enumerate(readers)]
        from tunestream.inference.scoring import score

        facts, is_alone = [study.facts for study in studies], len(studies) == 1
        scored = [
            score(
                reader,
                examples,
                self.metrics,
                facts,
                with_base=is_alone and studies[0].is_study,
                predicts=predicts,
            )
            for reader, examples in zip(readers, held_out, strict=True)
        ]
        self.rival, self.best = scored[0] if is_alone else (scored[0][1], scored[1][1])
        """The base model, if it is to be had, or the first study; and the last study."""
        self.gains = {metric.label: self._gain(metric) for metric in self.metrics if self.rival}

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        logger.warning(message)

    def _leave_out_trained(self, keep: bool) -> None:
        whole, trained = self.cases, set[int]()
        for side, study in enumerate(self.studies):
            try:
                groups = trained_groups(study, {e.group for case in whole for e in case.examples[side]})
            except TunestreamError as error:
                fault = f"It can't be told which rows {study.name} was trained on: {error}".splitlines()[0]
                if not keep:
                    raise InputError(f"{fault}\nIf these rows are new to it, add --keep-trained.") from None
                logger.warning(fault)
                continue
            own = {i for i, case in enumerate(whole) if any(e.group in groups for e in case.examples[side])}
            if count := count_examples([whole[index] for index in own]):
                self._warn(
                    f"{study.name} was trained on {count:,} of the {count_examples(whole):,} examples, or on "
                    f"their prompts. {'That flatters it' if keep else 'They are left out'}."
                )
            trained |= own
        self.trained_examples = count_examples([whole[index] for index in trained])
        self.cases = [case for index, case in enumerate(whole) if keep or index not in trained]
        if not self.cases:
            raise InputError("No example is left. Give new rows, or add --keep-trained to score these.")

    def _checked_examples(self, side: int, reader: StudyReader) -> HeldOut:
        held_out = held_out_of(self.cases, side)
        for metric in self.metrics:
            for name, examples in held_out.examples.items():
                reader.task.check_examples(reader.study.facts, name, examples, metric)
            if reader.task.formula(metric).needs_base and reader.study.base_name != self.studies[0].base_name:
                self._warn(f"Each model's {metric.label} is measured against its own base, and those differ.")
        return held_out

    def _gain(self, metric: Metric) -> Gain:
        """The interval draws whole groups, so both models' examples of a case must be in the same one."""
        assert self.rival
        pair = []
        for side, scored in ((-1, self.best), (0, self.rival)):
            groups: dict[str, list[int]] = {case.source: [] for case in self.cases}
            for case in self.cases:
                groups[case.source] += [case.examples[0][0].group] * len(case.examples[side])
            arrays = {name: np.array(each, np.uint64) for name, each in groups.items()}
            pair.append(replace(scored.scores[metric.label], groups=arrays))
        return paired_gain([(pair[0], pair[1])], Ranking(str(metric.direction)), 0)


def metrics_of(studies: Sequence[StoredStudy], names: Sequence[str]) -> list[Metric]:
    """Unless they are named, the metric that all were tuned for. The loss is always among them."""
    first, last = studies[0], studies[-1]
    if not names and first.metric.label == last.metric.label:
        try:
            names = [last.metric_named(last.metric.label).label]
        except InputError as error:  # A function that can't be had.
            logger.warning(f"The metric of {last.name} is left out. {str(error).splitlines()[0]}")
    of_first = first.task.reported_metrics(first.facts)
    shared = [name for name in last.task.reported_metrics(last.facts) if name in of_first]
    names = [*names, *(shared or ["loss"])]
    has_bytes = first is not last and "bits_per_byte" in last.task.metrics
    if has_bytes and first.processor.get_vocab() != last.processor.get_vocab():
        logger.info("The models have different tokenizers, so bits per byte stand for scores by the token.")
        names = ["bits_per_byte" if name in _BY_TOKEN else name for name in names]
    owners = {first.metric.label: first, last.metric.label: last}
    metrics = [owners.get(name, last).metric_named(name) for name in names]
    return list({metric.label: metric for metric in metrics}.values())


def _read(
    studies: Sequence[StoredStudy], sources: Sequence[Source], needed: Sequence[Metric]
) -> tuple[list[StudyReader], list[Case]]:
    """As rows for the studies' own task, or failing that for the general one, if it has the metrics."""
    general, max_length = studies[0].task.general(), min(study.setup.max_length for study in studies)
    own = studies[0].task if studies[0].task is studies[-1].task else general
    lacking = [m.label for m in needed if not m.is_custom and m.label not in general.metrics]
    if lacking and own is general:
        raise InputError(f"--metric: only one of the studies has {lacking[0]}. Name one of {general.name}.")
    errors = []
    for task in dict.fromkeys([own] if lacking else [own, general]):
        readers = [StudyReader(s, s.task.general() if task is general else task, max_length) for s in studies]
        try:
            rows = {source.name: [reader.read(source) for reader in readers] for source in sources}
        except InputError as error:
            errors.append(error)
            continue
        cases = [case for name, each in rows.items() for case in cases_of(name, each)]
        if cases := cases if sources else common_test_set(readers):
            return readers, cases
        raise InputError(
            f"{' and '.join(study.name for study in studies)} have no {'test ' * (not sources)}example in "
            "common.\nCompare them on rows that both can read and neither was trained on, with --data FILE."
        )
    raise errors[0]
