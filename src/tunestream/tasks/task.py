"""A task owns its rows and its model. Nothing outside tasks/ asks which task it has.

The class serves commands that load no model, so a task's file imports torch only inside its methods. An
instance holds a loaded model.
"""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from numpy.typing import ArrayLike

from tunestream.config.hyperparameters import Hyperparameters, Scale, default_space
from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.examples import E
from tunestream.data.groups import Grouping, group_of
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks.user_metric import user_statistics
from tunestream.train.prefix_tree import Ids
from tunestream.train.pretrained import ModelKind
from tunestream.train.scores import Array, Formula, Scores
from tunestream.train.served_template import Prompts
from tunestream.train.tokenizer import load_tokenizer, max_length_for

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.data.corpus import Corpus
    from tunestream.data.encoder import Encoder
    from tunestream.train.base_model import BaseModel
    from tunestream.train.history import History
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs
    from tunestream.train.weights import Weights

Facts = dict[str, Any]
"""What a task finds out once a study, as JSON. Workers and later commands load the model with it."""
Part = tuple[str, list[tuple[str, bool]]]
"""A title, and stretches of text with whether each is trained."""


@dataclass(frozen=True)
class Critic:
    """It scores examples, the higher the more wrong they look."""

    score: Callable[[Sequence[Any]], Array]
    scores: Array
    """Of a sample, each by a model that was not fitted to it."""
    decoys: Array
    """The scores of examples that were made wrong on purpose."""
    harm: float = 3.0
    """What a wrong row costs, against what a right one is worth."""


@dataclass(frozen=True)
class Graph:
    """What a saved model computes. `compute` runs `model` on what `processor` gives, and on `inputs`."""

    model: Any
    processor: Any
    compute: Callable[..., Tensor]
    output: str
    note: str
    """For the model card."""
    inputs: Mapping[str, Any] = field(default_factory=dict)


class Session(ABC):
    """`tunestream chat` with one model."""

    usage: str
    """The instructions that are shown in a terminal."""
    remembers = False
    """Whether earlier messages count."""

    @abstractmethod
    def reply(self, message: str, write: Callable[[str], None]) -> dict[str, Any]:
        """Writes the answer as it comes, and returns it as JSON data. A message that can't be answered
        raises `Unusable`, and the session goes on."""

    def clear(self) -> None:  # noqa: B027
        """Forget the earlier messages."""


class Task(ABC, Generic[E]):
    """`E` is the type of its examples."""

    name: ClassVar[str]
    """The value of a study's `task`, and the name of its file here."""
    variant_of: ClassVar[str | None] = None
    """The task whose name also selects this one, for other rows or another kind of model."""
    models: ClassVar[tuple[ModelKind, ...]] = ("encoder", "decoder")
    title: ClassVar[str]
    """For messages and the model card."""
    metrics: ClassVar[Mapping[str, Formula]]
    """The metrics that `statistics` serves. The first is the default."""
    suggested_model: ClassVar[str] = "distilbert/distilbert-base-uncased"
    pipeline: ClassVar[str] = "feature-extraction"
    """The Hub's tag for the saved model."""
    library: ClassVar[str] = "transformers"
    """The one that loads the whole model."""
    export_format: ClassVar[str | None] = None
    """The `export --format` that takes its model. It needs `stand_in`, and for "onnx" also `graph`."""
    baseline: ClassVar[str] = "constant guess"
    """What `guess` is called."""
    input_key: ClassVar[str] = "text"
    """The key of a source whose template a message is put into."""
    saved_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of a source whose templates the saved model adds by itself."""
    stand_ins: ClassVar[Mapping[str, Any]] = {"label": "0"}
    """What a row to predict gets for the target that it lacks, by a source's key or else by column."""
    sequences: ClassVar[int] = 1
    """How many sequences of up to `max_length` tokens one example has."""
    generates: ClassVar[bool] = False
    """Whether a prediction takes a pass for each token."""
    scoring_work: ClassVar[float] = 0.45
    """Scoring an example against training on it."""
    takes_guard: ClassVar[bool] = False
    takes_reward: ClassVar[bool] = False

    calibration: Any = None
    """What `calibrate` gave for the weights that are attached."""
    training_sample: Callable[[], Sequence[E]]
    """In a study, the examples that the default trains on first."""

    @classmethod
    def family(cls) -> str:
        return cls.variant_of or cls.name

    # Rows

    @classmethod
    def max_length(cls, study: Study) -> int:
        return max_length_for(study)

    @classmethod
    def processor(cls, study: Study) -> Any:
        return load_tokenizer(study)

    @classmethod
    @abstractmethod
    def encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> Encoder:
        """What turns rows into examples. Its `tokenizer` is saved with the model."""

    @classmethod
    def scoring_encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> Encoder:
        """The encoder for `eval` and `compare`. They read few rows, so it may keep more for `texts`."""
        return cls.encoder(processor, max_length, group_of)

    @classmethod
    def prediction_encoder(cls, study: Study, processor: Any) -> Encoder:
        """The encoder for rows that have `stand_ins`."""
        return cls.encoder(processor, cls.max_length(study), group_of)

    @classmethod
    def general(cls) -> type[Task]:
        """A task with the same model, whose rows need less. Studies that share it can be compared."""
        return cls

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        """Whether these first rows, which `shape` can read, were most likely collected for it."""
        return False

    @classmethod
    def shape(cls, source: Source, rows: Sequence[Row]) -> str:
        """Say how the task reads these rows, without a model, or raise `UnknownShape`."""
        return f"rows for {cls.title}"

    @classmethod
    def survey(cls, study: Study, corpus: Corpus) -> Facts:
        """What the model must know of the data, such as its classes."""
        return {}

    @classmethod
    def check_examples(cls, facts: Facts, name: str, examples: Sequence[E], metric: Metric) -> None:
        """Refuse a source's examples if they can't be scored."""

    @classmethod
    @abstractmethod
    def texts(cls, encoder: Any, example: E) -> dict[str, str]:
        """The example's `prompt` and its `reference` answer."""

    @classmethod
    def as_json(cls, encoder: Any, example: E) -> dict[str, Any]:
        """For `inspect --json`."""
        return cls.texts(encoder, example)

    @classmethod
    def as_parts(cls, encoder: Any, example: E) -> list[Part]:
        """For `inspect`."""
        texts = cls.texts(encoder, example)
        return [("", [(texts["prompt"], False)]), ("label: ", [(texts["reference"], True)])]

    @classmethod
    def notes(cls, encoder: Any) -> dict[str, str]:
        """What `inspect` says of the encoder, by title."""
        return {}

    @classmethod
    def token_ids(cls, examples: Sequence[E]) -> list[Ids]:
        """The sequences on which `dtype: auto` tries 16 bits. Without any, it takes random tokens."""
        return []

    @classmethod
    def lengths(cls, example: E) -> list[tuple[int, int]]:
        """The tokens of each of its sequences, and how many of them are trained."""
        return [(len(example), 0)]

    # The model

    @classmethod
    def was_trained_for(cls, study: Study) -> bool:
        """Whether the model already does this task. That decides where the rows suit several."""
        return False

    @classmethod
    @abstractmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> BaseModel:
        """Load `study.model`, which may be a folder that `save` wrote."""

    def __init__(
        self, base: BaseModel, encoder: Any = None, facts: Facts | None = None, folder: Path | None = None
    ) -> None:
        """`folder` is the study's, where a task may keep what it computes."""
        self.base, self.facts, self._encoder, self._folder = base, dict(facts or {}), encoder, folder

    def prepare(self, sample: Callable[[], list[E]]) -> None:
        """Called once a command, before any trial. It may warn, and add to `facts`."""

    def setup(self) -> dict[str, Any]:
        """The fields of `Setup` that are its own."""
        return {}

    # Training

    @classmethod
    def default_space(cls, scale: Scale) -> dict[str, Any]:
        return default_space(scale)

    def fit_head(self, examples: Sequence[E], micro: MicroBatching) -> Sequence[Tensor]:
        """For `head_init: probe`, the first values of the parameters of `base.new_head`."""
        return ()

    def critic(self, sample: Sequence[E], micro: MicroBatching) -> Critic | None:
        """For finding wrong rows, from the base model and the examples that the default trains on first."""
        return None

    def rollout(self, batch: list[E], weights: Weights, micro: MicroBatching, seed: int) -> list[Any]:
        """What `backward` gets for these examples. An update costs their lengths.

        It must follow from its arguments: a batch that was drawn before a pause is drawn again after it.
        """
        return batch

    @classmethod
    def cost_ratio(cls, facts: Facts) -> float:
        """The usual cost of a rollout, against that of its examples. It sets the tokens of an epoch."""
        return 1

    def batch_statistics(self, batch: Sequence[Any]) -> dict[str, float]:
        """Of a rollout, for the run's history. The names are the same at every update."""
        return {}

    def still_learns(self, history: History, since: int) -> bool:
        """Whether training after so many tokens promises a gain that the held-out score has yet to show."""
        return False

    def stop_cause(self, history: History) -> str | None:
        """Why a run with this history can learn no more."""
        return None

    def backward(
        self, batch: Sequence[E], weights: Weights, micro: MicroBatching, scale: float = 1
    ) -> Tensor:
        """Leave the gradient of `scale` times the batch's loss in `weights`, and return that product.

        A loss that is no sum over examples, as with in-batch negatives, overrides this.
        """
        import torch

        from tunestream.train.balancing import balancing_losses

        total, divisor = torch.zeros((), device=self.base.device), self.terms(batch) / scale
        parts = [[batch[i] for i in part] for part in micro.cut(batch, packed=self.base.forward.is_packed)]
        for part in parts:
            self.before_loss(part, weights)
        with self.base.running(dropout=self.uses_dropout(weights.hparams), checkpointing=micro.checkpointing):
            for part in parts:
                with balancing_losses(self.base.model, self.base.balancing) as others:
                    loss = self.summed_loss(part, weights.hparams) / divisor
                sum((other * self.terms(part) / divisor for other in others), loss).backward()
                total += loss.detach()
        return total

    @property
    def has_summed_loss(self) -> bool:
        """Only then can trials share a pass."""
        return type(self).backward is Task.backward

    def before_loss(self, examples: Sequence[E], weights: Weights) -> None:
        """Called for each micro-batch, outside any forward pass."""

    def summed_loss(self, examples: Sequence[E], hparams: Hyperparameters) -> Tensor:
        """A sum, so that micro-batches add up to the same gradient however a batch is cut."""
        raise NotImplementedError

    def terms(self, examples: Sequence[E]) -> int:
        """How many terms a batch's loss is the mean of."""
        return len(examples)

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        """Whether the base model's own dropout is on in training."""
        return True

    # Scores and predictions

    @classmethod
    def formula(cls, metric: Metric) -> Formula:
        return Formula(metric.direction or "maximize") if metric.is_custom else cls.metrics[metric.label]

    @classmethod
    def reported_metrics(cls, facts: Facts) -> list[str]:
        """The metrics that a study reports beside its own."""
        return list(cls.metrics)

    def calibrate(self, validation: Outputs) -> Any:
        """What is tuned on the validation set, such as thresholds, as JSON. A checkpoint keeps it."""
        return None

    def score(self, outputs: Outputs, metric: Metric) -> Scores:
        if metric.is_custom:
            rows: ArrayLike = user_statistics(metric, lambda: self.predictions(outputs))
        else:
            rows = self.statistics(outputs, metric)
        return outputs.held_out.scores(self.formula(metric), outputs.held_out.by_source(rows))

    @abstractmethod
    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        """A row for each example, as the metric's `Formula` takes it."""

    def by_field(self, outputs: Outputs, metric: Metric) -> dict[str, float]:
        """For a metric of extraction, how often each field is right, the worst first."""
        return {}

    def align(self, studies: Sequence[Facts]) -> None:
        """From now on, give statistics whose columns mean the same for all of these studies."""

    @abstractmethod
    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        """For each example, its `answer` as text, and whatever else `eval --predictions` should write."""

    def predictions(self, outputs: Outputs) -> list[dict[str, Any]]:
        pairs = zip(outputs.examples, self.predict(outputs), strict=True)
        return [self.texts(self._encoder, example) | predicted for example, predicted in pairs]

    def predict_rows(self, outputs: Outputs, rows: Sequence[slice]) -> list[dict[str, Any]]:
        """The columns that `tunestream predict` adds to each row, given where its examples are."""
        found = self.predict(outputs)
        return [{"prediction": last.pop("answer"), **last} for row in rows for last in found[row][-1:]]

    def guess(self, examples: Sequence[E]) -> Any:
        """The best constant output for these examples. A new head is random, so this is the baseline."""
        return None

    def errors(self, outputs: Outputs, split: str) -> dict[str, Any]:
        """Fields of `Conclusion` that show the winner's errors better than its worst examples would."""
        return {}

    def session(self, described: Description, prompts: Prompts, history: bool | None) -> Session:
        raise InputError(
            f"A model for {self.title} takes whole rows, and no messages.\n"
            "Get its answers with `tunestream predict DIR --data FILE --to FILE.jsonl`."
        )

    # Saving

    def save(self, weights: Weights, folder: Path) -> None:
        from tunestream.train.saving import save_merged

        save_merged(weights, folder)
        self._encoder.tokenizer.save_pretrained(folder)

    def graph(self) -> Graph:
        raise NotImplementedError

    def stand_in(self, runtime: Any) -> None:
        """From now on an export makes the model's passes: a function that runs the graph, or a server."""
        raise NotImplementedError

    @classmethod
    def auto_class(cls, described: Description) -> str:
        """The class of transformers that loads the whole model."""
        return "AutoModel"

    @classmethod
    def saves_adapter(cls, described: Description) -> bool:
        return False

    @classmethod
    def loading_code(
        cls, described: Description, folder: str, *, merged: bool = False, base: str | None = None
    ) -> str:
        """The lines of Python that load what `save` wrote, or what `export --merge` made of it.

        `base` is where an adapter's base model is looked for, if not where the adapter says.
        """
        kind = cls.auto_class(described)
        arguments = json.dumps(folder, ensure_ascii=False) + trust_argument(described)
        return (
            f"from transformers import {kind}, AutoTokenizer\n"
            f"model = {kind}.from_pretrained({arguments})\n"
            f"tokenizer = AutoTokenizer.from_pretrained({arguments})"
        )


def pipeline_code(pipeline: str, described: Description, folder: str, options: str) -> str:
    arguments = (
        f'"{pipeline}", {json.dumps(folder, ensure_ascii=False)}{trust_argument(described)}, {options}'
    )
    return f"from transformers import pipeline\nmodel = pipeline({arguments})"


def library_code(kind: str, described: Description, folder: str) -> str:
    arguments = json.dumps(folder, ensure_ascii=False) + trust_argument(described)
    return f"from sentence_transformers import {kind}\nmodel = {kind}({arguments})"


def trust_argument(described: Description) -> str:
    return ", trust_remote_code=True" if described.study.get("trust_remote_code") else ""
