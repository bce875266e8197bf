"""Where segments run: in this process, in local processes, or on Ray."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunestream.errors import InputError
from tunestream.workers.execution import Objective
from tunestream.workers.inline import InlineWorker
from tunestream.workers.messages import Workers
from tunestream.workers.processes import ProcessWorkers


def start_workers(
    objective: Objective,
    count: int,
    ray: str | None,
    files: Sequence[Path] = (),
    *,
    gpus: int | None = None,
    killable: bool = False,
) -> Workers:
    """With `killable`, a single worker is a process of its own too, if the objective can be sent to one."""
    if ray is not None:
        from tunestream.workers.ray.pool import RayWorkers

        return RayWorkers(objective, ray, count, files, gpus)
    if count > 1 or gpus:
        return ProcessWorkers(objective, count, gpus)
    if killable and os.name == "posix":
        with suppress(InputError):
            return ProcessWorkers(objective, 1)
    return InlineWorker(objective)
