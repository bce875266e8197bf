"""What the tasks of a cross-encoder share, whatever their rows."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tunestream.config.hyperparameters import Hyperparameters
from tunestream.config.study import Study
from tunestream.data.examples import RowExample
from tunestream.store.records import Description
from tunestream.tasks.classifier.head_classes import head_classes
from tunestream.tasks.head_task import HeadTask
from tunestream.tasks.retrieval.rows import Pairs, PairTask, by_row
from tunestream.tasks.task import Facts, library_code
from tunestream.train.pretrained import load_config

if TYPE_CHECKING:
    from torch import Tensor

    from tunestream.tasks.classifier.model import Classifier
    from tunestream.train.outputs import Outputs


class JoinedPairs(Pairs):
    """A cross-encoder reads the query once with each passage."""

    def measured(self, query: str, passages: list[str]) -> dict[str, Any]:
        sequences = self.ids([(query, passage) for passage in passages])
        return {"cost": sum(map(len, sequences)), "remark": self.remark(sequences)}


class RerankingTask(PairTask, HeadTask[RowExample]):
    models, suggested_model = ("encoder",), "cross-encoder/ms-marco-MiniLM-L6-v2"
    pipeline, library, baseline = "text-ranking", "sentence-transformers", "random order"

    @classmethod
    def was_trained_for(cls, study: Study) -> bool:
        return len(head_classes(config := load_config(study))) == 1 and config.problem_type != "regression"

    @classmethod
    def load_model(cls, study: Study, facts: Facts, dtype: str) -> Classifier:
        from tunestream.tasks.classifier.model import Classifier

        keeps_head = len(head_classes(load_config(study))) == 1
        return Classifier(study, dtype, ["relevance"], keeps_head=keeps_head, problem_type=None)

    def pair_logits(self, pairs: Sequence[tuple[str, str]]) -> Tensor:
        return self.base.logits(self._encoder.ids(pairs))

    def criterion(self, logits_NC: Tensor, targets: Tensor) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits_NC[:, 0], targets)

    def uses_dropout(self, hparams: Hyperparameters) -> bool:
        return False

    def predict_rows(self, outputs: Outputs, rows: Sequence[slice]) -> list[dict[str, Any]]:
        pairs = [
            pair for e in outputs.examples for pair in product(e.values["queries"], e.values["passages"])
        ]
        return by_row(outputs.examples, self._scores(pairs, outputs).tolist())

    def _scores(self, pairs: list[tuple[str, str]], outputs: Outputs) -> NDArray[Any]:
        from tunestream.train.outputs import in_batches

        if outputs.guess is not None:
            return np.zeros(len(pairs))
        return in_batches(self.base, outputs.micro, self._encoder.ids(pairs), self.base.logits)[:, 0]

    def guess(self, examples: Sequence[RowExample]) -> list[float]:
        return [0.0]

    @classmethod
    def loading_code(cls, described: Description, folder: str, **options: Any) -> str:
        return library_code("CrossEncoder", described, folder)
