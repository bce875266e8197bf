"""What the tasks share whose queries each rank passages: mined negatives, and scores from the rankings."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from tunestream.config.scoring import Metric
from tunestream.data.examples import RowExample
from tunestream.tasks.retrieval.mining import Miner
from tunestream.tasks.retrieval.rows import PairTask

if TYPE_CHECKING:
    from tunestream.train.outputs import Advance, Outputs


class QueryTask(PairTask):
    @cached_property
    def _miner(self) -> Miner:
        return Miner(self.training_sample(), self._encoder)

    @abstractmethod
    def judged(self, examples: Sequence[RowExample], outputs: Outputs) -> dict[str, dict[str, Any]]:
        """By query, what `judge` says of its ranking. The examples are one source's."""

    def _rankings(self, outputs: Outputs) -> list[dict[str, Any]]:
        def attempt(advance: Advance) -> list[dict[str, Any]]:
            found = []
            for examples in outputs.held_out.examples.values():
                judged = self.judged(examples, outputs)
                found += [judged[example.values["query"]] for example in examples]
                advance(len(examples))
            return found

        return outputs.once("rankings", attempt)

    def statistics(self, outputs: Outputs, metric: Metric) -> ArrayLike:
        return [[ranking[metric.label], 1] for ranking in self._rankings(outputs)]

    def predict(self, outputs: Outputs) -> list[dict[str, Any]]:
        return [{key: ranking[key] for key in ("answer", "rank")} for ranking in self._rankings(outputs)]
