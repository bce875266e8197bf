"""A pool with one Ray actor per worker slot, which grows and shrinks as nodes join and leave."""

import logging
import math
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tunestream.errors import InputError, TunestreamError
from tunestream.workers import remote
from tunestream.workers.execution import Objective
from tunestream.workers.messages import Again, Damaged, Job, Lost, Outcome, SlotListener
from tunestream.workers.ray.actor import Actor
from tunestream.workers.ray.bundle import FileBundle
from tunestream.workers.ray.cluster import connected

logger = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3
"""A node is skipped once this many of its workers in a row have died before they were ready."""
START_SECONDS = 60
"""For so long, a worker that isn't ready is expected to be soon."""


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


@dataclass
class _Worker:
    slot: Slot
    actor: Any
    thread: threading.Thread = field(init=False)
    jobs: queue.SimpleQueue[Job] = field(default_factory=queue.SimpleQueue)
    is_ready: bool = False
    is_dismissed: bool = False


class RayWorkers:
    def __init__(
        self, objective: Objective, address: str, count: int, files: Sequence[Path], gpus: int | None
    ) -> None:
        self._objective, self._count, self._gpus = remote.dumps(objective), count, gpus
        self._bundle = FileBundle.for_objective(objective, files)
        self._events: queue.SimpleQueue[tuple[_Worker, Any]] = queue.SimpleQueue()
        self._workers: dict[str, _Worker] = {}
        self._started_at: dict[str, float] = {}
        self._closed_until: dict[str, float] = {}
        self._failed_starts: Counter[str] = Counter()
        self._last_failure = ""
        self._copy_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._shown: set[Any] = set()
        self._polled_at, self._waiting_since = -math.inf, time.monotonic()
        self._connection = ExitStack()
        self._ray = self._connection.enter_context(connected(address))

    @property
    def slots(self) -> list[str]:
        return [name for name, worker in self._workers.items() if worker.is_ready]

    @property
    def starting(self) -> list[str]:
        recent = {name for name, at in self._started_at.items() if time.monotonic() - at < START_SECONDS}
        return [name for name, worker in self._workers.items() if name in recent and not worker.is_ready]

    def submit(self, slot: str, job: Job) -> None:
        self._workers[slot].jobs.put(replace(job, folder=None))

    def replace(self, slot: str, after: float = 0.0) -> None:
        self._closed_until[slot] = time.monotonic() + after
        if worker := self._workers.pop(slot, None):
            worker.is_dismissed = True
            worker.thread.join(10)
        self._start_actors()

    def wait(self, listener: SlotListener, seconds: float) -> None:
        if time.monotonic() - self._polled_at >= 1:
            self._start_actors()
            self._polled_at = time.monotonic()
        try:
            worker, event = self._events.get(timeout=seconds)
        except queue.Empty:
            return
        if worker.is_dismissed or not remote.is_event(event, self._shown):
            return
        if isinstance(event, Lost):
            worker.thread.join(10)
            self._start_actors()
        listener(worker.slot.name, event)

    def _start_actors(self) -> None:
        for name, worker in list(self._workers.items()):
            if not worker.thread.is_alive():
                del self._workers[name]
                if not worker.jobs.empty():  # It died while idle, which is no fault of the job.
                    self._events.put((worker, Again(worker.jobs.get().trial)))
        slots = worker_slots(self._ray.nodes(), self._count, self._gpus)
        if self._gpus and not slots and not self._started_at:
            raise InputError(f"No node of the Ray cluster has {self._gpus} GPUs. Lower --gpus-per-trial.")
        healthy = [slot for slot in slots if self._failed_starts[slot.node] < MAX_FAILED_STARTS]
        if slots and not healthy:
            raise TunestreamError(f"No worker starts on the Ray cluster:\n{self._last_failure}")
        for slot in healthy:
            is_free = (
                slot.name not in self._workers and self._closed_until.get(slot.name, 0) <= time.monotonic()
            )
            if is_free and (self._count == 1 or len(self._workers) < self._count):
                self._start_actor(slot)
        if self.slots:
            self._waiting_since = time.monotonic()
        elif time.monotonic() - self._waiting_since > 120:
            self._waiting_since = time.monotonic()
            logger.warning("Still waiting for a Ray worker: no node is free, or files are being copied.")

    def _start_actor(self, slot: Slot) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options = {"num_cpus": slot.cpus, "num_gpus": slot.gpus, "max_restarts": 0}
        strategy = NodeAffinitySchedulingStrategy(slot.node, soft=False)
        actor_class = self._ray.remote(Actor).options(scheduling_strategy=strategy, **options)
        worker = _Worker(slot, actor_class.remote(self._bundle, max(1, int(slot.cpus))))
        worker.thread = threading.Thread(target=self._drive_actor, args=(worker,), daemon=True)
        self._workers[slot.name], self._started_at[slot.name] = worker, time.monotonic()
        worker.thread.start()

    def _drive_actor(self, worker: _Worker) -> None:
        """Set up one actor and feed it jobs until it dies or is dismissed. Runs in a driver thread."""
        try:
            self._prepare(worker)
            worker.is_ready = True
            self._failed_starts[worker.slot.node] = 0
            while not worker.is_dismissed:
                with suppress(queue.Empty):
                    self._run(worker, worker.jobs.get(timeout=0.2))
        except self._ray.exceptions.RayError as error:
            if not worker.is_ready:
                self._failed_starts[worker.slot.node] += 1
                self._last_failure = str(error)
        except Exception as error:
            self._events.put((worker, error))
        finally:
            worker.is_ready = False
            self._ray.kill(worker.actor)

    def _call(self, worker: _Worker, method: str, *arguments: Any) -> Any:
        """Gives up when the worker is dismissed, so that no thread is inside Ray as it shuts down."""
        reference = getattr(worker.actor, method).remote(*arguments)
        while not worker.is_dismissed:
            with suppress(self._ray.exceptions.GetTimeoutError):
                return self._ray.get(reference, timeout=0.2)
        raise TunestreamError("The worker was dismissed.")

    def _prepare(self, worker: _Worker) -> None:
        self._call(worker, "ping")
        with self._copy_locks[worker.slot.node]:  # The workers of a node share one copy.
            for file in self._call(worker, "missing_files"):
                for offset, chunk in file.chunks():
                    self._call(worker, "write_chunk", file, offset, chunk)
        if error := self._call(worker, "load", self._objective, remote.log_level()):
            raise error

    def _run(self, worker: _Worker, job: Job) -> None:
        try:
            self._call(worker, "ping")
        except self._ray.exceptions.RayError:
            worker.jobs.put(job)
            raise
        pickled = remote.dumps(replace(job, checkpoint=job.checkpoint and job.checkpoint.in_memory()))
        try:
            self._call(worker, "start", pickled)
            event = None
            while not isinstance(event, Outcome | Damaged | TunestreamError):
                self._events.put((worker, event := self._call(worker, "next_event")))
        except self._ray.exceptions.RayError as error:
            self._events.put(
                (worker, Lost(job.trial, f"Its Ray worker or node died ({type(error).__name__})."))
            )
            raise

    def close(self) -> None:
        for worker in self._workers.values():
            worker.is_dismissed = True
        with self._connection:
            while self._workers:
                self._workers.popitem()[1].thread.join(10)
