"""Finished runs, from the search or trained again at another length or seed."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

from tunestream.config.units import Budget
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.finetune.objective import STEPS, FineTuning
from tunestream.report.observers import observers_for
from tunestream.search.ranking import Ranking
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.train.flat_checkpoints import with_names
from tunestream.train.weights import Weights
from tunestream.tuning.driver import drive
from tunestream.tuning.settings import Settings

logger = logging.getLogger("tunestream")


@dataclass(frozen=True)
class Finalist:
    folder: StudyFolder
    trial: int
    params: dict[str, Any]
    seed: int

    @property
    def assessment(self) -> Assessment:
        return cast(Assessment, self.folder.records(self.trial))

    @contextmanager
    def attached(self, context: TrainingContext) -> Iterator[Weights]:
        with context.weights(self.params, self.seed) as weights:
            self.folder.restore(self.trial, run=_WeightsOfRun(weights))
            yield weights


@dataclass(frozen=True)
class _WeightsOfRun:
    weights: Weights

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights.load_state_dict(with_names(state, self.weights)["weights"])


class Repeats(ExitStack):
    """Each repeat is a study of one run under repeats/, so it survives a kill as the search does."""

    def __init__(
        self, context: TrainingContext, folder: StudyFolder, untrained: Assessment, progress: bool
    ) -> None:
        super().__init__()
        assert folder.path
        self._root = folder.path / "repeats"
        self._context, self._untrained, self._progress = context, untrained, progress
        self._done: dict[str, Finalist | None] = {}
        self.tokens = 0

    def train(self, name: str, params: dict[str, Any], length: int, seed: int) -> Finalist | None:
        """None if it diverged."""
        key = hashlib.sha256(json.dumps([params, length, seed], sort_keys=True).encode()).hexdigest()[:12]
        if key not in self._done:
            study, metric = self._context.study, self._context.metric
            logger.info("Training the %s again: %s tokens, seed %d.", name, f"{length:,}", seed)
            folder = self.enter_context(StudyFolder(self._root / key, plain=True))
            drive(
                FineTuning(self._context, length, self._untrained),
                Space.parse({name: {"choices": [value]} for name, value in params.items()}),
                folder,
                Settings(
                    STEPS, Budget(1, "runs"), seed=seed, ranking=Ranking(str(metric.direction)), ray=study.ray
                ),
                observers_for((), None, terminal=self._progress, metric=metric.label),
            )
            result = folder.write_result()
            self.tokens += result.tokens or 0
            self._done[key] = Finalist(folder, 0, params, seed) if result.best else None
        return self._done[key]

    def drop_unused(self) -> None:
        """Those of an earlier winner."""
        with suppress(FileNotFoundError):
            for path in self._root.iterdir():
                if path.name not in self._done:
                    shutil.rmtree(path, ignore_errors=True)
