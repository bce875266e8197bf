"""Where segments run: in this process, in local processes, or on Ray."""

from collections.abc import Sequence
from pathlib import Path

from tunestream.workers.execution import Objective
from tunestream.workers.inline import InlineWorker
from tunestream.workers.messages import Workers


def start_workers(objective: Objective, count: int, ray: str | None, files: Sequence[Path] = ()) -> Workers:
    if ray is not None:
        from tunestream.workers.ray.pool import RayWorkers

        return RayWorkers(objective, ray, count, files)
    if count > 1:
        from tunestream.workers.processes import ProcessWorkers

        return ProcessWorkers(objective, count)
    return InlineWorker(objective)
