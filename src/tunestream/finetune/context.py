"""The model and the data of a study, as one process holds them for all of its trials."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, ClassVar

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.data import groups
from tunestream.data.census import Census
from tunestream.data.corpus import Corpus
from tunestream.data.encoder import Encoder
from tunestream.data.examples import Example, identity
from tunestream.data.training import ExampleStream
from tunestream.finetune.facts import Assessment
from tunestream.finetune.identity import settings_identity
from tunestream.finetune.loaded_models import LoadedModels
from tunestream.finetune.local_files import relocated
from tunestream.finetune.placement import placed
from tunestream.finetune.plan import Sizes
from tunestream.finetune.requirements import on_metrics
from tunestream.store.records import Description
from tunestream.store.trial_result import GUARD_RISE
from tunestream.tasks import metric_of, task_of
from tunestream.tasks.choice import with_task
from tunestream.tasks.task import Facts, Task
from tunestream.text.inheritance import with_inherited_templates
from tunestream.train.pretrained import without_adapter
from tunestream.train.scores import HeldOut, Scores
from tunestream.workers.turns import give_way

if TYPE_CHECKING:
    from tunestream.train.base_model import BaseModel
    from tunestream.train.loop import Run
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs
    from tunestream.train.shared_pass import SharedPass
    from tunestream.train.weights import Weights

_MOST_SAMPLED = 4096


@dataclass
class Choices:
    """Made once from samples, free memory or timing. A resumed study and every worker get the same."""

    max_length: int
    splits: dict[str, Any] | None = None
    dtype: str | None = None
    micro_batch: dict[str, Any] = field(default_factory=dict)
    trials_per_pass: int = 1
    checkpoint_tokens: int = 0
    """Writing a checkpoint and reading it again take as long as training on so many."""
    priors: dict[str, Any] = field(default_factory=dict)
    """The values of the parameters that a trial lacks because of `when`."""
    held_out_share: float = 1.0
    """Below 1 where a time budget could not pay for scoring the whole default holdout."""
    task: Facts | None = None
    sample_tokens: int = 48
    """The length of the report's sample answers."""
    unscored: list[int] = field(default_factory=list)
    """Held-out groups that another of the study's models can't read."""
    suspects: dict[str, list[int]] = field(default_factory=dict)
    """The training rows that look wrong, by source."""
    model_bytes: int = 0
    began: str = field(default_factory=lambda: datetime.now().isoformat())
    """When the study began. Some chat templates write the date."""


class TrainingContext:
    """Each part is loaded at its first use, so that the cheap refusals come before the slow work."""

    corpus_class: ClassVar[type[Corpus]] = Corpus
    group_of = staticmethod(groups.group_of)

    @classmethod
    def completed(cls, study: Study, stored: Description | None) -> Study:
        """The study with all that its sources leave unsaid."""
        return with_inherited_templates(with_task(study, stored))

    @classmethod
    def identity(cls, study: Study, stored: dict[str, Any]) -> dict[str, Any]:
        return settings_identity(study)

    @classmethod
    def task_of(cls, study: Study) -> type[Task]:
        return task_of(study)

    @staticmethod
    def upgraded(state: dict[str, Any], weights: "Weights") -> dict[str, Any]:
        """A run's state from a checkpoint, in today's form."""
        return state

    def __init__(
        self, study: Study, choices: Choices, folder: Path | None, loaded: LoadedModels | None = None
    ) -> None:
        """`loaded` is shared by the contexts of a study of several models."""
        self.study, self.choices, self.folder, self.loaded = study, choices, folder, loaded
        self.task_type, self.metric = self.task_of(study), metric_of(study)
        self._open, self._ranks = ExitStack(), ExitStack()
        self._corpora: dict[int, Corpus] = {}
        self._heads: dict[str, Any] = {}
        self._passed_over: dict[bool, dict[object, int]] = {}
        self._held_out: dict[str, HeldOut] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads its own."""
        return type(self), (self.study, self.choices, self.folder, self.loaded)

    def relocated(self, mapping: dict[Path, Path]) -> "TrainingContext":
        """For a machine that has copies of the study's files."""
        return type(self)(relocated(self.study, mapping), self.choices, None, self.loaded)

    def close(self) -> None:
        self._ranks.close()
        self._open.close()

    @cached_property
    def encoder(self) -> Any:
        return self._encoder_of(self.task_type, self.task_type.processor(self.study))

    def _encoder_of(self, task: type[Task], processor: Any) -> Encoder:
        encoder = task.encoder(processor, self.choices.max_length, self.group_of)
        encoder.today = datetime.fromisoformat(self.choices.began)
        return encoder

    @property
    def corpus(self) -> Corpus:
        return self._corpus(self.study.seed)

    def use_plan(self, splits: dict[str, Any]) -> None:
        """In place of the one that the corpus made, before anything rests on that."""
        self._corpora.pop(self.study.seed).close()
        self.choices.splits = splits

    def _corpus(self, seed: int) -> Corpus:
        """The splits are fixed, so another seed changes only the order."""
        if seed not in self._corpora:
            study, plan = self.study, self.choices.splits
            corpus = self.corpus_class(
                study.data,
                study.validation,
                study.test,
                encoder=self.encoder,
                seed=seed,
                plan=plan,
                folder=self.folder,
                census=Census.of(study, classifies=self.encoder.has_labels),
            )
            self._corpora[seed] = self._open.enter_context(corpus)
            self.choices.splits = corpus.plan()
        return self._corpora[seed]

    @cached_property
    def sizes(self) -> Sizes:
        corpus = self.corpus
        known = all(size["known"] for size in corpus.plan()["sizes"].values())
        tokens = {name: round(count * self.cost_ratio) for name, count in corpus.epoch_tokens().items()}
        return Sizes(tokens, sum(corpus.epoch_examples().values()), corpus.default_shares(), known)

    @property
    def cost_ratio(self) -> float:
        return self.task_type.cost_ratio(self.choices.task or {})

    def prepare_task(self) -> None:
        self.task.prepare(lambda: self.held_out("validation").all() + self.corpus.sample())
        self.choices.task = self.task.facts
        vars(self).pop("sizes", None)  # They rest on its facts.

    @cached_property
    def guard_corpus(self) -> Corpus | None:
        if not (guard := self.study.guard):
            return None
        corpus = self.corpus_class(
            self.study.data,
            guard.data,
            encoder=self._encoder_of(self.task_type.general(), self.encoder.tokenizer),
            seed=0,
            plan=self.corpus.plan(),
            is_guard=True,
            folder=self.folder,
        )
        return self._open.enter_context(corpus)

    @property
    def corpora(self) -> list[Corpus]:
        return [self.corpus, *filter(None, [self.guard_corpus])]

    def check_data(self) -> None:
        """Stops the study if its data was edited."""
        for corpus in self.corpora:
            corpus.check_unchanged()

    def held_out(self, split: str) -> HeldOut:
        """`split` is "validation", "test" or "guard"."""
        if split not in self._held_out:
            corpus = self.guard_corpus if split == "guard" else self.corpus
            role = "validation" if split == "guard" else split
            examples = corpus.held_out(role) if corpus else {}
            self._held_out[split] = HeldOut(
                examples,
                corpus.held_out_weights(role) if corpus and examples else {},
                split != "guard" and self.corpus.is_stratified,
            )
            for name, found in examples.items() if split != "guard" else ():
                self.task_type.check_examples(self.task_facts, name, found, self.metric)
        whole = self._held_out[split]
        if split != "guard" and (unscored := set(self.choices.unscored)):
            kept = {
                name: [e for e in found if e.group not in unscored] for name, found in whole.examples.items()
            }
            whole = replace(whole, examples={name: found for name, found in kept.items() if found})
        return whole if getattr(self.study, split) else whole.thinned(self.choices.held_out_share)

    @property
    def judging_split(self) -> str:
        return "test" if self.held_out("test") else "validation"

    @property
    def task_facts(self) -> Facts:
        if self.choices.task is None:
            self.choices.task = self.task_type.survey(self.study, self.corpus) | {"trains_experts": True}
        return self.choices.task

    @cached_property
    def task(self) -> Task:
        """The task with its model loaded."""
        self._make_room()
        kind, facts, dtype = self.task_type, self.task_facts, self.dtype()
        base = placed(lambda study: kind.load_model(study, facts, dtype).as_in(facts), self.study, dtype)
        if base.ranks:
            self._ranks.callback(base.ranks.close)
        self.choices.model_bytes = sum(weight.nbytes for weight in base.model.parameters())
        self._make_room()
        task = self.task_type(base, self.encoder, self.task_facts, self.folder)
        task.training_sample = lambda: self.first_examples({}, self.sizes.epoch_tokens, self.study.seed)
        return task

    @property
    def base(self) -> "BaseModel":
        return self.task.base

    def _make_room(self) -> None:
        if self.loaded:
            self.loaded.hold(self, self.choices.model_bytes)

    def unload(self) -> None:
        """Leave the device to workers or to another model. The model is loaded again at its next use."""
        from tunestream.train.device import release_memory

        for loaded in ("task", "shared_pass"):
            vars(self).pop(loaded, None)
        self._ranks.close()
        if self.loaded:
            self.loaded.forget(self)
        release_memory()

    def dtype(self) -> str:
        from tunestream.train.device import choose_device
        from tunestream.train.precision import choose_dtype

        if self.study.train.dtype != "auto":
            return self.study.train.dtype
        if self.choices.dtype is None:
            sequences = self.task_type.token_ids(self.held_out("validation").all()[:4])
            study = without_adapter(self.study)
            self.choices.dtype = choose_dtype(study, choose_device(study.device), sequences)
        return self.choices.dtype

    @cached_property
    def micro(self) -> "MicroBatching":
        from tunestream.train.microbatch import MicroBatching

        return MicroBatching(**self.choices.micro_batch)

    @cached_property
    def _scoring_micro(self) -> "MicroBatching":
        """Its own, so that running out of memory in generation doesn't slow training."""
        return replace(self.micro)

    @cached_property
    def shared_pass(self) -> "SharedPass":
        from tunestream.train.shared_pass import SharedPass

        return SharedPass(self.task, give_way)

    def weights(self, params: Mapping[str, Any], seed: int) -> "Weights":
        from tunestream.train.weights import Weights

        self._make_room()
        return Weights(self.base, Hyperparameters.of({**self.choices.priors, **params}), seed)

    @contextmanager
    def training(
        self, params: Mapping[str, Any], length: int, seed: int, *, fresh: bool = True
    ) -> Iterator[tuple["Run", ExampleStream]]:
        """`length` is the schedule's. A run that is not `fresh` is about to load a checkpoint."""
        from tunestream.train.loop import Run

        self._corpus(seed).check_unchanged()
        self.check_data()
        with closing(self._examples(params, seed)) as examples, self.weights(params, seed) as weights:
            if weights.hparams.head_init == "probe" and self.base.new_head and fresh:
                kept = self.sizes.epoch_tokens - sum(self._left_out(params).values())
                self._start_head(params, min(length, kept), seed)
            shared = self.shared_pass if self.choices.trials_per_pass > 1 else None
            try:
                yield (
                    Run(self.task, weights, examples, self.micro, length=length, seed=seed, shared=shared),
                    examples,
                )
            finally:
                if shared:
                    shared.forget(weights)

    def _examples(self, params: Mapping[str, Any], seed: int) -> ExampleStream:
        examples = self._corpus(seed).training(params.get("mixture") or self.corpus.default_shares())
        examples.left_out = self._left_out(params)
        return examples

    def rows_left_out(self, params: Mapping[str, Any]) -> dict[str, list[int]]:
        given, found = (
            self.study.train.leave_out,
            self.choices.suspects if params.get("drop_suspects") else {},
        )
        return {name: sorted({*given.get(name, ()), *found.get(name, ())}) for name in given | found}

    def _left_out(self, params: Mapping[str, Any]) -> dict[object, int]:
        """The length of each such example, by its identity."""
        if (key := bool(params.get("drop_suspects"))) not in self._passed_over:
            found: dict[object, int] = {}
            for name, rows in self.rows_left_out(params).items():
                wanted = set(rows)
                for row, example in self.corpus.training_rows(name) if rows else ():
                    if row > rows[-1]:
                        break
                    if row in wanted:
                        found[identity(example)] = len(example)
            self._passed_over[key] = found
        return self._passed_over[key]

    def first_examples(self, params: Mapping[str, Any], tokens: int, seed: int) -> list[Example]:
        """The examples that a run trains on first, up to about `tokens`."""
        found: list[Example] = []
        with closing(self._examples(params, seed)) as examples:
            while tokens > 0 and len(found) < _MOST_SAMPLED:
                found.append(next(examples))
                tokens -= len(found[-1])
        return found

    def _start_head(self, params: Mapping[str, Any], tokens: int, seed: int) -> None:
        if (
            key := repr((params.get("mixture"), params.get("drop_suspects"), tokens, seed))
        ) not in self._heads:
            self._heads[key] = self.task.fit_head(self.first_examples(params, tokens, seed), self.micro)
        for weight, values in zip(self.base.new_head.parameters(), self._heads[key], strict=False):
            weight.data.copy_(values)

    def trained_groups(self, params: Mapping[str, Any], tokens: int, seed: int) -> set[int] | None:
        """The groups that a run of `tokens` has read, and those of all training rows of the small sources."""
        most = max((source.examples for source in self.corpus.summaries() if source.exact), default=0)
        groups = {example.group for _, split, example in self.corpus.in_file_order(most) if split == "train"}
        with closing(self._examples(params, seed)) as examples:
            while tokens > 0:
                groups.add((example := next(examples)).group)
                tokens -= len(example)
        return groups

    @cached_property
    def guess(self) -> Any:
        """The constant output that stands for the base model, if its head is new and so random."""
        if not self.base.new_head:
            return None
        return self.task.guess(self.task.training_sample())

    def outputs(
        self, held_out: HeldOut, weights: "Weights | None", max_new_tokens: int | None = None
    ) -> "Outputs":
        """With the weights that are attached just now. Without any, those of the base model."""
        from tunestream.train.outputs import Outputs

        guess, most = None if weights else self.guess, max_new_tokens or self.metric.max_new_tokens
        return Outputs(self.base, held_out, self._scoring_micro, weights, guess, most)

    def score(self, held_out: HeldOut, weights: "Weights | None", metric: Metric | None = None) -> Scores:
        return self.task.score(self.outputs(held_out, weights), metric or self.metric)

    def scores_of(self, assessment: Assessment) -> Scores:
        return self.held_out("validation").scores(self.task_type.formula(self.metric), assessment["counts"])

    def guard_limits(self, untrained: Assessment) -> dict[str, float]:
        """The most that a segment may record. Each model is held to its own loss before training."""
        return {GUARD_RISE: self.study.guard.tolerance} if self.study.guard else {}

    def latency_ms(self) -> float:
        """The median time to score one validation example, with no adapter."""
        from tunestream.train.outputs import Outputs

        seconds = []
        for example in self.held_out("validation").thinned(0).all():
            outputs, began = Outputs(self.base, HeldOut({"": [example]}, {}), self.micro), time.perf_counter()
            self.task.statistics(outputs, Metric(name=next(iter(self.task.metrics))))
            seconds.append(time.perf_counter() - began)
        return round(1000 * median(seconds), 3)

    def assess(self, weights: "Weights | None") -> Assessment:
        outputs = self.outputs(self.held_out("validation"), weights)
        self.task.calibration = calibration = self.task.calibrate(outputs) if weights else None
        scores = self.task.score(outputs, self.metric)
        counts = {name: counts.tolist() for name, counts in scores.counts.items()}
        found = Assessment(value=scores.value, by_source=scores.by_source(), counts=counts)
        if calibration is not None:
            found["calibration"] = calibration
        if self.study.guard:
            found["guard"] = self.score(self.held_out("guard"), weights, Metric(name="loss")).value
        if rules := on_metrics(self.study):
            found["required"] = {
                name: (
                    scores if name == self.metric.label else self.task.score(outputs, Metric(name=name))
                ).value
                for name in dict.fromkeys(rule.name for rule in rules)
            }
        return found
