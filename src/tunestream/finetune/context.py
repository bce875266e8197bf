"""The model and the data of a study, as one process holds them for all of its trials."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.scoring import Metric
from tunestream.config.study import Study
from tunestream.data import groups
from tunestream.data.census import Census
from tunestream.data.corpus import Corpus
from tunestream.data.training import ExampleStream
from tunestream.errors import InputError
from tunestream.finetune.facts import Assessment
from tunestream.finetune.identity import settings_identity
from tunestream.finetune.loaded_models import LoadedModels
from tunestream.finetune.plan import Sizes
from tunestream.finetune.special_tokens import stop_tokens
from tunestream.store.records import Description
from tunestream.tasks import metric_of, task_of
from tunestream.tasks.sft import Supervised
from tunestream.text.examples import Example, ExampleKind
from tunestream.text.inheritance import with_inherited_templates
from tunestream.text.tokenising import Encoder
from tunestream.train.head_classes import head_classes, in_head_order
from tunestream.train.pretrained import load_config, without_adapter
from tunestream.train.scores import HeldOut, Scores
from tunestream.train.tokenizer import load_tokenizer, pair_separator

if TYPE_CHECKING:
    from tunestream.train.base_model import BaseModel
    from tunestream.train.evaluation import Evaluator
    from tunestream.train.loop import Run
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.weights import Weights

_MOST_SAMPLED = 4096


@dataclass
class Choices:
    """Made once from samples, free memory or timing. A resumed study and every worker get the same."""

    max_length: int
    splits: dict[str, Any] | None = None
    dtype: str | None = None
    micro_batch: dict[str, Any] = field(default_factory=dict)
    priors: dict[str, Any] = field(default_factory=dict)
    """They stand in for parameters that a trial lacks because of `when`."""
    held_out_share: float = 1.0
    """Below 1 where a time budget could not pay for scoring the whole default holdout."""
    trained_tokens: list[int] = field(default_factory=list)
    """Those whose embeddings are trained beside the adapters."""
    sample_tokens: int = 48
    """The most that each of the report's sample answers has."""
    unscored: list[int] = field(default_factory=list)
    """Held-out groups that another of the study's models can't read."""
    model_bytes: int = 0


class TrainingContext:
    """Each part is loaded at its first use, so that the cheap refusals come before the slow work."""

    corpus_class: ClassVar[type[Corpus]] = Corpus
    group_of = staticmethod(groups.group_of)
    as_released = False

    @classmethod
    def completed(cls, study: Study, stored: Description | None) -> Study:
        """The study with all that its sources leave unsaid."""
        return with_inherited_templates(study)

    @classmethod
    def identity(cls, study: Study, stored: dict[str, Any]) -> dict[str, Any]:
        return settings_identity(study)

    @classmethod
    def metric_of(cls, study: Study) -> Metric:
        return metric_of(study)

    def __init__(
        self, study: Study, choices: Choices, folder: Path | None, loaded: LoadedModels | None = None
    ) -> None:
        """`loaded` is shared by the contexts of a study of several models."""
        self.study, self.choices, self.folder, self.loaded = study, choices, folder, loaded
        self.task, self.metric = task_of(study), self.metric_of(study)
        self._open = ExitStack()
        self._corpora: dict[int, Corpus] = {}
        self._heads: dict[str, Any] = {}
        self._held_out: dict[str, HeldOut] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads its own."""
        return type(self), (self.study, self.choices, self.folder, self.loaded)

    def close(self) -> None:
        self._open.close()

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(load_tokenizer(self.study), self.task.reads, self.choices.max_length, self.group_of)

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
                census=Census.of(study, classifies=self.task.classifies()),
            )
            self._corpora[seed] = self._open.enter_context(corpus)
            self.choices.splits = corpus.plan()
        return self._corpora[seed]

    @cached_property
    def sizes(self) -> Sizes:
        corpus = self.corpus
        known = all(size["known"] for size in corpus.plan()["sizes"].values())
        return Sizes(
            corpus.epoch_tokens(), sum(corpus.epoch_examples().values()), corpus.default_shares(), known
        )

    @cached_property
    def guard_corpus(self) -> Corpus | None:
        if not (guard := self.study.guard):
            return None
        encoder = Encoder(self.encoder.tokenizer, Supervised.reads, self.choices.max_length, self.group_of)
        corpus = self.corpus_class(
            self.study.data,
            guard.data,
            encoder=encoder,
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
            self._check_labels(examples)
        whole = self._held_out[split]
        if split != "guard" and (unscored := set(self.choices.unscored)):
            kept = {
                name: [e for e in found if e.group not in unscored] for name, found in whole.examples.items()
            }
            whole = replace(whole, examples={name: found for name, found in kept.items() if found})
        return whole if getattr(self.study, split) else whole.thinned(self.choices.held_out_share)

    def _check_labels(self, examples: Mapping[str, list[Example]]) -> None:
        known = {None, *self.corpus.labels()}
        for name, found in examples.items():
            if unknown := sorted(str(label) for label in {example.label for example in found} - known):
                raise InputError(
                    f"{name} has labels that the training data lacks: {', '.join(unknown[:5])}."
                    + (" -1 as a rule stands for unlabelled.\n" if "-1" in unknown else "\n")
                    + "Check their spelling, add training rows for them, or leave them out with `filter`."
                )

    @cached_property
    def base(self) -> "BaseModel":
        from tunestream.train.base_model import BaseModel

        labels = self.corpus.labels()
        if self.task.classifies() and len(labels) < 2:
            raise InputError(f'Every row has the label "{labels[0]}". Name the right column with --label.')
        kept = self._classes_of_head(labels) if labels else None
        self._make_room()
        base = BaseModel(
            self.study,
            kept or labels,
            keeps_head=bool(kept),
            as_released=self.as_released,
            dtype=self._dtype(),
        )
        base.train_rows_of(self.choices.trained_tokens)
        if self.task.reads == ExampleKind.PREFERENCE:
            base.keep_pristine_on_device()
        if self.corpus.plan().get("text_pairs") and not base.forward.causal:
            base.forward.separator = pair_separator(self.encoder.tokenizer)
        self.choices.model_bytes = sum(weight.nbytes for weight in base.model.parameters())
        self._make_room()
        return base

    def _make_room(self) -> None:
        if self.loaded:
            self.loaded.hold(self, self.choices.model_bytes)

    def unload(self) -> None:
        """Leave the device to workers or to another model. The model is loaded again at its next use."""
        from tunestream.train.device import release_memory

        for name in ("base", "evaluator"):
            vars(self).pop(name, None)
        if self.loaded:
            self.loaded.forget(self)
        release_memory()

    def _dtype(self) -> str:
        from tunestream.train.device import choose_device
        from tunestream.train.precision import choose_dtype

        if self.study.train.dtype != "auto":
            return self.study.train.dtype
        if self.choices.dtype is None:
            examples = [
                example for found in self.held_out("validation").examples.values() for example in found
            ]
            sequences = [example.tokens.ids for example in examples[:4]]
            study = without_adapter(self.study)
            self.choices.dtype = choose_dtype(study, choose_device(study.device), sequences)
        return self.choices.dtype

    def _classes_of_head(self, labels: list[str]) -> list[str] | None:
        return in_head_order(head_classes(load_config(self.study)), labels)

    @cached_property
    def sample(self) -> list[Example]:
        """Examples to find special tokens in."""
        held = [example for found in self.held_out("validation").examples.values() for example in found]
        return held + self.corpus.sample()

    @cached_property
    def stop_tokens(self) -> list[int]:
        return [] if self.task.classifies() else stop_tokens(self.encoder, self.sample)

    @cached_property
    def micro(self) -> "MicroBatching":
        from tunestream.train.microbatch import MicroBatching

        return MicroBatching(**self.choices.micro_batch)

    @cached_property
    def evaluator(self) -> "Evaluator":
        from tunestream.train.evaluation import Evaluator

        task = self.task(self.base, self.folder)
        return Evaluator(task, self.encoder.tokenizer, self.micro)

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
        shares = params.get("mixture") or self.corpus.default_shares()
        with closing(self._corpus(seed).training(shares)) as examples, self.weights(params, seed) as weights:
            if weights.hparams.head_init == "probe" and self.base.new_head and fresh:
                self._start_head(shares, min(length, self.sizes.epoch_tokens), seed)
            yield Run(self.evaluator.task, weights, examples, self.micro, length=length, seed=seed), examples

    def first_examples(self, shares: Mapping[str, float], tokens: int, seed: int) -> list[Example]:
        """Those that a run trains on first, up to about so many tokens, and a bounded number."""
        found: list[Example] = []
        with closing(self._corpus(seed).training(shares)) as examples:
            while tokens > 0 and len(found) < _MOST_SAMPLED:
                found.append(next(examples))
                tokens -= len(found[-1])
        return found

    def _start_head(self, shares: Mapping[str, float], tokens: int, seed: int) -> None:
        from tunestream.train.linear_probe import fit_head

        if (key := repr((shares, tokens, seed))) not in self._heads:
            self._heads[key] = fit_head(self.base, self.first_examples(shares, tokens, seed), self.micro)
        assert self.base.new_head
        for weight, values in zip(self.base.new_head.parameters(), self._heads[key], strict=False):
            weight.data.copy_(values)

    @property
    def has_majority_baseline(self) -> bool:
        return self.base.new_head is not None

    @contextmanager
    def untrained(self) -> Iterator[None]:
        """What stands for the base model. A new head is random, so the classes' shares stand for it."""
        if self.has_majority_baseline:
            import torch

            examples = self.first_examples(self.sizes.shares, self.sizes.epoch_tokens, self.study.seed)
            counts = Counter(example.label for example in examples)
            shares = torch.tensor(
                [counts[label] + 0.5 for label in self.base.labels], device=self.base.device
            )
            self.base.label_log_shares = (shares / shares.sum()).log()
        try:
            yield
        finally:
            self.base.label_log_shares = None

    def score(self, split: str, weights: "Weights | None") -> Scores:
        """With the weights that are attached to the base model just now."""
        if split != "guard":
            return self.evaluator.score(self.held_out(split), self.metric, weights)
        evaluator = replace(self.evaluator, task=Supervised(self.base))
        return evaluator.score(self.held_out(split), Metric(name="loss"), weights)

    def assess(self, weights: "Weights | None") -> Assessment:
        scores = self.score("validation", weights)
        counts = {name: counts.tolist() for name, counts in scores.counts.items()}
        found = Assessment(value=scores.value, by_source=scores.by_source(), counts=counts)
        if self.study.guard:
            found["guard"] = self.score("guard", weights).value
        return found
