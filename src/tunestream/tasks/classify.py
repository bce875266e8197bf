"""Classification with one label for each example. Its own task is for text, with an encoder or a decoder."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tunestream.config.scoring import Metric
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.data.examples import E
from tunestream.data.groups import Grouping
from tunestream.data.labels import as_number, listed
from tunestream.data.rows import Row
from tunestream.errors import InputError
from tunestream.store.records import Description
from tunestream.tasks.choice import suited_tasks
from tunestream.tasks.classifier.confusion import MacroF1, class_report
from tunestream.tasks.classifier.head_classes import check_labels, head_classes, in_head_order
from tunestream.tasks.classifier.original_texts import TextKeepingEncoder
from tunestream.tasks.head_task import HeadTask
from tunestream.tasks.multilabel import MultiLabel
from tunestream.tasks.task import Critic, Facts, Part, Session
from tunestream.tasks.text_task import TextTask
from tunestream.text.examples import Example, ExampleKind
from tunestream.text.shapes import Shape
from tunestream.text.shapes.fields import records_in
from tunestream.text.shapes.items import NotToLearn, Unusable
from tunestream.train.pretrained import load_config
from tunestream.train.scores import Formula
from tunestream.train.served_template import Prompts

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.data.corpus import Corpus
    from tunestream.tasks.classifier.model import Classifier
    from tunestream.train.microbatch import MicroBatching
    from tunestream.train.outputs import Outputs

logger = logging.getLogger("tunestream")

_MOST_FRACTIONS = 11
"""Half stars from 0 to 5 may be meant as classes."""


def _are_scores(labels: Collection[str]) -> bool:
    numbers = {number for label in labels if (number := as_number(label)) is not None}
    return len(numbers) > max(_MOST_FRACTIONS, len(labels) / 2) and not all(map(float.is_integer, numbers))


class SingleLabel(HeadTask[E]):
    """One class for each example, of text or of an image."""

    metrics: ClassVar[Mapping[str, Formula]] = {
        "loss": Formula("minimize"),
        "accuracy": Formula("maximize"),
        "macro_f1": MacroF1("maximize"),
    }
    baseline = "majority class"

    @classmethod
    @abstractmethod
    def model_class(cls) -> type[Classifier]: ...

    @classmethod
    def own_classes(cls, study: Study, labels: Sequence[str]) -> list[str]:
        """Those of the model's head, if it has one that may serve for these labels."""
        return head_classes(load_config(study))

    @classmethod
    def was_trained_for(cls, study: Study) -> bool:
        return len(head_classes(load_config(study))) > 1

    @classmethod
    def survey(cls, study: Study, corpus: Corpus) -> Facts:
        """`labels` are the data's, and `classes` the head's, which has more if the model brings it along."""
        cls.check_classes(labels := corpus.labels())
        classes = in_head_order(cls.own_classes(study, labels), labels) or labels
        return {"labels": labels, "classes": classes, "text_pairs": bool(corpus.plan().get("text_pairs"))}

    @classmethod
    def check_classes(cls, labels: Sequence[str]) -> None:
        if len(labels) < 2:
            raise InputError(f'Every row has the label "{labels[0]}". Name the right column with --label.')
        if _are_scores(labels):
            raise InputError(
                f"The labels are scores, and each of their {len(labels):,} values would be a class.\n"
                'These rows fit --task regress. If they are classes, name them so: --label "class {COLUMN}"'
            )

    @classmethod
    def check_examples(cls, facts: Facts, name: str, examples: Sequence[E], metric: Metric) -> None:
        check_labels(name, (str(example.label) for example in examples), facts["classes"])

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> Classifier:
        own = cls.own_classes(study, facts["labels"])
        return cls.model_class()(
            study,
            dtype,
            facts["classes"],
            keeps_head=in_head_order(own, facts["labels"]) == facts["classes"],
            renews_head=facts.get("renews_head", True),
            text_only=facts.get("text_only", False),
        )

    def __init__(
        self, base: Classifier, encoder: Any = None, facts: Facts | None = None, folder: Path | None = None
    ) -> None:
        super().__init__(base, encoder, facts)
        self._counted = base.classes

    def prepare(self, sample: Callable[[], list[E]]) -> None:
        if self.base.new_head and (classes := self.own_classes(self.base.study, self.base.classes)):
            logger.warning(
                f"The model's head has the classes {listed(classes)}, and the data has "
                f"{listed(self.base.classes)}, so a new head is trained. To keep the model's own, label the "
                "rows with the names of its classes, or with their numbers from 0."
            )

    def setup(self) -> dict[str, Any]:
        return {"labels": self.base.classes}

    def critic(self, sample: Sequence[E], micro: MicroBatching) -> Critic | None:
        from tunestream.tasks.critics import of_labels

        if not self.base.last_layer or len({example.label for example in sample}) < 2:
            return None
        return of_labels(sample, partial(self.features, micro=micro), self.targets, len(self.base.classes))

    def targets(self, examples: Sequence[E]) -> NDArray[np.int64]:
        return np.array([self.base.numbers[str(example.label)] for example in examples], np.int64)

    def _log_probabilities(self, outputs: Outputs) -> NDArray[np.float32]:
        import torch

        return torch.from_numpy(outputs.of(self.logits)).log_softmax(1).numpy()

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        said_N, true_N = outputs.of(self.logits).argmax(1), self.targets(outputs.examples)
        if metric.name == "macro_f1":
            numbers = {name: number for number, name in enumerate(self._counted)}
            counted_C = np.array([numbers[name] for name in self.base.classes])
            return np.column_stack([counted_C[said_N], counted_C[true_N], np.full(len(true_N), len(numbers))])
        losses_N = -self._log_probabilities(outputs)[np.arange(len(true_N)), true_N]
        return np.column_stack(
            [losses_N if metric.name == "loss" else said_N == true_N, np.ones(len(true_N))]
        )

    def align(self, studies: Sequence[Facts]) -> None:
        self._counted = sorted({name for facts in studies for name in facts["classes"]})

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        said_N, confidence_N = (
            outputs.of(self.logits).argmax(1),
            np.exp(self._log_probabilities(outputs).max(1)),
        )
        return [
            {"answer": self.base.classes[said], "confidence": confidence}
            for said, confidence in zip(said_N, confidence_N.tolist(), strict=True)
        ]

    def guess(self, examples: Sequence[E]) -> list[float]:
        """The logarithm of each class's share."""
        counts = Counter(example.label for example in examples)
        sizes_C = np.array([counts[name] + 0.5 for name in self.base.classes])
        return [float(value) for value in np.log(sizes_C / sizes_C.sum())]

    def errors(self, outputs: Outputs, split: str) -> dict[str, Any]:
        return {"classes": class_report(self.base.classes, self.predictions(outputs), split)}


class Classification(TextTask, SingleLabel[Example]):
    name, title = "classify", "text classification"
    reads = ExampleKind.LABELLED
    # A fitted head leaves the adapters little to learn, and a high rate soon undoes it.
    rate_factors = 1 / 3, 1

    @classmethod
    def suits(cls, source: Source, rows: Sequence[Row]) -> bool:
        shape, labels = Shape(source, cls.reads, rows), set[str]()
        for row in records_in(rows):
            with suppress(Unusable, NotToLearn, RecursionError):
                labels.add(getattr(shape.read(row, [])[0], "label", ""))
        are_classes = super().suits(source, rows) and not _are_scores(labels)
        return are_classes and not suited_tasks([MultiLabel], [(source, rows)])

    @classmethod
    def scoring_encoder(cls, processor: Any, max_length: int, group_of: Grouping) -> TextKeepingEncoder:
        return TextKeepingEncoder(processor, cls.reads, max_length, group_of)

    @classmethod
    def texts(cls, encoder: Any, example: Example) -> dict[str, str]:
        if isinstance(encoder, TextKeepingEncoder):
            return {"prompt": encoder.text_of(example), "reference": str(example.label)}
        return {
            "prompt": _decode(encoder, example, skip_special_tokens=True),
            "reference": str(example.label),
        }

    @classmethod
    def as_json(cls, encoder: Any, example: Example) -> dict[str, Any]:
        ids = example.tokens.ids.tolist()
        return {"input_ids": ids, "label": example.label, "text": _decode(encoder, example)}

    @classmethod
    def as_parts(cls, encoder: Any, example: Example) -> list[Part]:
        return [("", [(_decode(encoder, example), False)]), ("label: ", [(str(example.label), True)])]

    @classmethod
    def model_class(cls) -> type[Classifier]:
        from tunestream.tasks.classifier.model import Classifier

        return Classifier

    def logits(self, examples: Sequence[Example]) -> Tensor:
        return self.base.logits([example.tokens.ids for example in examples])

    def session(self, described: Description, prompts: Prompts, history: bool | None) -> Session:
        from tunestream.tasks.classifier.session import Classifying

        return Classifying(self.base, self._encoder, prompts, takes_pairs=self.facts["text_pairs"])


def _decode(encoder: Any, example: Example, **options: Any) -> str:
    return str(encoder.tokenizer.decode(example.tokens.ids, clean_up_tokenization_spaces=False, **options))


TASK = Classification
