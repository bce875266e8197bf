"""A pool with one Ray actor per worker slot, which grows and shrinks as nodes join and leave."""

import logging
import math
import time
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunestream.errors import InputError, TunestreamError
from tunestream.workers import remote
from tunestream.workers.execution import Objective
from tunestream.workers.messages import DIED, Again, Job, Outcome, SlotListener
from tunestream.workers.ray.actor import Actor
from tunestream.workers.ray.bundle import FileBundle
from tunestream.workers.ray.cluster import connected

logger = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3
"""A node is skipped once this many of its workers in a row have died before they were ready."""
START_SECONDS = 60
"""A worker that isn't ready counts as starting for this long."""

_Calls = Generator[Any, Any, None]
"""Yields a reference for each call of an actor, is sent its result, and yields None after the last."""


@dataclass(frozen=True)
class Slot:
    """The share of a node that one worker reserves."""

    node: str
    index: int
    cpus: float = field(compare=False)
    gpus: float = field(compare=False)

    @property
    def name(self) -> str:
        return f"{self.index} of node {self.node[:8]}"


def worker_slots(nodes: Sequence[dict[str, Any]], count: int, each: int | None = None) -> list[Slot]:
    """One slot per GPU, or per node if there are no GPUs. A `count` above 1 is spread evenly.

    With `each`, a slot has that many GPUs of one node to itself.
    """
    usable = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    equipped = [node for node in usable if node["Resources"].get("GPU", 0) >= (each or 1e-4)]
    usable = equipped if equipped or each else usable
    units = [max(1, int(node["Resources"].get("GPU", 0)) // (each or 1)) for node in usable]
    per_unit = 1 if each else max(1, math.ceil(count / max(1, sum(units))))
    slots = []
    for node, unit in zip(usable, units, strict=True):
        # Rounded down: Ray counts in ten-thousandths, and the shares must not add up to more than there is.
        cpus = node["Resources"]["CPU"] / (unit * per_unit)
        cpus = math.floor(cpus) or math.floor(cpus * 1000) / 1000
        gpus = each or (math.floor(1000 / per_unit) / 1000 if equipped else 0)
        slots += [Slot(node["NodeID"], index, cpus, gpus) for index in range(unit * per_unit)]
    return sorted(slots, key=lambda slot: (slot.index, slot.node))


class _Worker:
    calls: _Calls

    def __init__(self, slot: Slot, actor: Any) -> None:
        self.slot, self.actor, self.started_at = slot, actor, time.monotonic()
        self.is_ready = False
        self.pending: Any = None
        """The reference of the call that it waits for."""
        self.on_death: dict[int, Again | Outcome] = {}
        """The event for each of its jobs, should the actor die now."""
        self.unsent: list[tuple[int, bytes]] = []

    def begin(self, calls: _Calls) -> None:
        self.calls, self.pending = calls, next(calls)


class RayWorkers:
    is_inline = False

    def __init__(
        self, objective: Objective, address: str, count: int, files: Sequence[Path], gpus: int | None
    ) -> None:
        self._objective, self._count, self._gpus = remote.dumps(objective), count, gpus
        self._bundle = FileBundle.for_objective(objective, files)
        self._workers: dict[str, _Worker] = {}
        self._failed_starts: Counter[str] = Counter()
        self._last_failure = ""
        self._copying: set[str] = set()
        self._shown: set[Any] = set()
        self._polled_at, self._waiting_since = -math.inf, time.monotonic()
        self._connection = ExitStack()
        self._ray = self._connection.enter_context(connected(address))

    @property
    def slots(self) -> list[str]:
        return [name for name, worker in self._workers.items() if worker.is_ready]

    @property
    def starting(self) -> list[str]:
        since = time.monotonic() - START_SECONDS
        return [name for name, w in self._workers.items() if not w.is_ready and w.started_at > since]

    def submit(self, slot: str, job: Job) -> None:
        job = replace(job, folder=None, checkpoint=job.checkpoint and job.checkpoint.in_memory())
        worker = self._workers[slot]
        worker.unsent.append((job.trial, remote.dumps(job)))
        worker.on_death[job.trial] = Again(job.trial)  # A death before the ping is no fault of the job.
        if not worker.pending:
            worker.begin(_run(worker))

    def replace(self, slot: str) -> None:
        if worker := self._workers.pop(slot, None):
            worker.calls.close()
            self._ray.kill(worker.actor)
        self._start_actors()

    def wait(self, listener: SlotListener, seconds: float) -> None:
        if time.monotonic() - self._polled_at >= 1:
            self._start_actors()
        waiting = {worker.pending: worker for worker in self._workers.values() if worker.pending}
        if not waiting:
            time.sleep(seconds)
            return
        self._ray.wait(list(waiting), timeout=seconds)
        for reference in self._ray.wait(list(waiting), num_returns=len(waiting), timeout=0)[0]:
            if (worker := waiting[reference]) is self._workers.get(worker.slot.name):
                self._advance(worker, listener)

    def _advance(self, worker: _Worker, listener: SlotListener) -> None:
        try:
            result = self._ray.get(worker.pending)
        except self._ray.exceptions.RayError as error:
            if not worker.is_ready:
                self._failed_starts[worker.slot.node] += 1
                self._last_failure = str(error)
            self.replace(worker.slot.name)
            messages = [*worker.on_death.values()]
        else:
            worker.pending, messages = worker.calls.send(result), [result]
        for message in messages:
            if worker.is_ready and message and remote.is_event(message, self._shown):
                listener(worker.slot.name, message)

    def _start_actors(self) -> None:
        slots, now = worker_slots(self._ray.nodes(), self._count, self._gpus), time.monotonic()
        if self._gpus and not slots and self._polled_at == -math.inf:
            raise InputError(f"No node of the Ray cluster has {self._gpus} GPUs. Lower --gpus-per-trial.")
        self._polled_at = now
        healthy = [slot for slot in slots if self._failed_starts[slot.node] < MAX_FAILED_STARTS]
        if slots and not healthy:
            raise TunestreamError(f"No worker starts on the Ray cluster:\n{self._last_failure}")
        for slot in healthy:
            if slot.name not in self._workers and (self._count == 1 or len(self._workers) < self._count):
                self._start_actor(slot)
        if self.slots:
            self._waiting_since = now
        elif now - self._waiting_since > 120:
            self._waiting_since = now
            logger.warning("Still waiting for a Ray worker: no node is free, or files are being copied.")

    def _start_actor(self, slot: Slot) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options = {"num_cpus": slot.cpus, "num_gpus": slot.gpus, "max_restarts": 0}
        strategy = NodeAffinitySchedulingStrategy(slot.node, soft=False)
        actor_class = self._ray.remote(Actor).options(scheduling_strategy=strategy, **options)
        actor = actor_class.remote(self._bundle, max(1, int(slot.cpus)))
        worker = self._workers[slot.name] = _Worker(slot, actor)
        worker.begin(self._prepare(worker))

    def _prepare(self, worker: _Worker) -> _Calls:
        actor, node = worker.actor, worker.slot.node
        yield actor.ping.remote()
        while node in self._copying:  # The workers of a node share one copy.
            yield actor.ping.remote(0.1)
        self._copying.add(node)
        try:
            for file in (yield actor.missing_files.remote()):
                for offset, chunk in file.chunks():
                    yield actor.write_chunk.remote(file, offset, chunk)
        finally:
            self._copying.remove(node)
        if error := (yield actor.load.remote(self._objective, remote.log_level())):
            raise error
        worker.is_ready, self._failed_starts[node] = True, 0
        yield None

    def close(self) -> None:
        with self._connection:
            while self._workers:
                self._ray.kill(self._workers.popitem()[1].actor)


def _run(worker: _Worker) -> _Calls:
    while worker.on_death:
        while worker.unsent:
            yield worker.actor.ping.remote()
            trial = worker.unsent[0][0]
            worker.on_death[trial] = Outcome(
                trial, "failed", 0, cause="Its Ray worker or node died.", kind=DIED
            )
            yield worker.actor.start.remote(worker.unsent.pop(0)[1])
        if isinstance(event := (yield worker.actor.next_event.remote()), Outcome | Again):
            del worker.on_death[event.trial]
    yield None
