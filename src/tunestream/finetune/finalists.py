"""Finished runs, from the search or trained again at another length or seed."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

from tunestream.config.units import Budget
from tunestream.finetune.base_models import Candidate, candidate_of
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.facts import Assessment
from tunestream.finetune.kept import Kept, KeptWeights
from tunestream.finetune.objective import FineTuning, FineTuningOfEach
from tunestream.finetune.placement import worker_gpus
from tunestream.finetune.plan import STEPS, RunLength
from tunestream.finetune.search import ranking_for
from tunestream.search.ranking import Ranking
from tunestream.search.space import Space
from tunestream.store.folder import StudyFolder
from tunestream.train.weights import Weights
from tunestream.tuning.driver import drive
from tunestream.tuning.events import Watch
from tunestream.tuning.settings import Settings

logger = logging.getLogger("tunestream")


@dataclass(frozen=True)
class Finalist:
    folder: StudyFolder
    trial: int
    params: dict[str, Any]
    seed: int
    length: RunLength
    of_one_run: bool = False

    @contextmanager
    def attached(self, context: TrainingContext) -> Iterator[tuple[Weights, Kept]]:
        """Its kept checkpoint."""
        with context.weights(self.params, self.seed) as weights:
            self.folder.restore(
                self.trial, run=(loaded := KeptWeights(weights, type(context), self.of_one_run))
            )
            records, full = cast(Assessment, self.folder.records(self.trial)), self.length.full
            yield weights, loaded.kept or Kept(full, full, records)


class Repeats(ExitStack):
    """Each repeat is a study of one run under repeats/, so it survives a kill as the search does."""

    def __init__(self, candidates: Sequence[Candidate], folder: StudyFolder, watch: Watch) -> None:
        super().__init__()
        assert folder.path
        self._root = folder.path / "repeats"
        self._candidates, self._watch = candidates, watch
        self._done: dict[str, Finalist | None] = {}
        self.tokens = 0

    def train(self, name: str, params: dict[str, Any], length: RunLength, seed: int) -> Finalist | None:
        """None if it diverged."""
        shape = length.full if length == RunLength.exactly(length.full) else vars(length)
        key = hashlib.sha256(json.dumps([params, shape, seed], sort_keys=True).encode()).hexdigest()[:12]
        if key not in self._done:
            candidate = candidate_of(self._candidates, params)
            context, study, metric = candidate.context, candidate.context.study, candidate.context.metric
            logger.info("Training the %s again: %s, seed %d.", name, context.sizes.spelled(length.full), seed)
            ranking = ranking_for(candidate)
            folder = self.enter_context(StudyFolder(self._root / key, plain=True))
            settings = Settings(
                STEPS,
                Budget(1, "runs"),
                seed=seed,
                ranking=Ranking(ranking.direction),
                ray=study.ray,
                gpus_per_trial=worker_gpus(study),
                is_apart=study.gpus_per_trial > 1,
            )
            if settings.runs_elsewhere:
                for each in self._candidates:
                    each.context.unload()
            drive(
                FineTuningOfEach({candidate.name: FineTuning(context, length, ranking, candidate.untrained)}),
                Space.parse({name: {"choices": [value]} for name, value in params.items()}),
                folder,
                settings,
                self._watch(metric.label),
            )
            result = folder.write_result()
            self.tokens += result.tokens or 0
            self._done[key] = Finalist(folder, 0, params, seed, length) if result.best else None
        return self._done[key]

    def drop_unused(self) -> None:
        """Those of an earlier winner."""
        with suppress(FileNotFoundError):
            for path in self._root.iterdir():
                if path.name not in self._done:
                    shutil.rmtree(path, ignore_errors=True)
