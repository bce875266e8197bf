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
from typing import Any, NamedTuple

from tunestream.errors import TunestreamError
from tunestream.workers import logs, serialisation
from tunestream.workers.execution import Objective
from tunestream.workers.messages import Damaged, Job, Listener, Lost, Outcome
from tunestream.workers.ray.actor import Actor
from tunestream.workers.ray.bundle import FileBundle
from tunestream.workers.ray.cluster import connected

logger = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3
"""A node is skipped once this many of its workers in a row have died before they were ready."""


@dataclass(frozen=True)
class Slot:
    """The share of a node that one worker reserves."""

    node: str
    index: int
    cpus: float = field(compare=False)
    gpus: float = field(compare=False)


def worker_slots(nodes: Sequence[dict[str, Any]], count: int) -> list[Slot]:
    """One slot per GPU, or per node if there are no GPUs. A `count` above 1 is spread evenly."""
    usable = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    usable = [node for node in usable if node["Resources"].get("GPU")] or usable
    units = [max(1, int(node["Resources"].get("GPU", 0))) for node in usable]
    per_unit = max(1, math.ceil(count / max(1, sum(units))))
    slots = []
    for node, unit in zip(usable, units, strict=True):
        # Rounded down: Ray counts in ten-thousandths, and the shares must not add up to more than there is.
        cpus = node["Resources"]["CPU"] / (unit * per_unit)
        cpus = math.floor(cpus) or math.floor(cpus * 1000) / 1000
        gpus = math.floor(1000 / per_unit) / 1000 if node["Resources"].get("GPU") else 0
        slots += [Slot(node["NodeID"], index, cpus, gpus) for index in range(unit * per_unit)]
    return sorted(slots, key=lambda slot: (slot.index, slot.node))


class _Worker(NamedTuple):
    actor: Any
    thread: threading.Thread


class RayWorkers:
    def __init__(self, objective: Objective, address: str, count: int, files: Sequence[Path] = ()) -> None:
        self._objective, self._count = serialisation.dumps(objective), count
        self._bundle = FileBundle.for_objective(objective, files)
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._workers: dict[Slot, _Worker] = {}
        self._ready: set[Slot] = set()
        self._failed_starts: Counter[str] = Counter()
        self._last_failure = ""
        self._copy_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._shown: set[logs.LogLine] = set()
        self._closing = threading.Event()
        self._polled_at, self._waiting_since = -math.inf, time.monotonic()
        self._connection = ExitStack()
        self._ray = self._connection.enter_context(connected(address))

    @property
    def capacity(self) -> int:
        return max(1, len(self._ready))

    def submit(self, job: Job) -> None:
        self._jobs.put(replace(job, folder=None))

    def wait(self, listener: Listener, seconds: float) -> None:
        if time.monotonic() - self._polled_at >= 1:
            self._start_actors()
            self._polled_at = time.monotonic()
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, logs.LogLine):
            logs.show_once(event, self._shown)
        else:
            listener(event)

    def _start_actors(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._workers = {slot: worker for slot, worker in self._workers.items() if worker.thread.is_alive()}
        slots = worker_slots(self._ray.nodes(), self._count)
        healthy = [slot for slot in slots if self._failed_starts[slot.node] < MAX_FAILED_STARTS]
        if slots and not healthy:
            raise TunestreamError(f"No worker starts on the Ray cluster:\n{self._last_failure}")
        for slot in healthy:
            if slot not in self._workers and (self._count == 1 or len(self._workers) < self._count):
                options = {"num_cpus": slot.cpus, "num_gpus": slot.gpus, "max_restarts": 0}
                strategy = NodeAffinitySchedulingStrategy(slot.node, soft=False)
                actor_class = self._ray.remote(Actor).options(scheduling_strategy=strategy, **options)
                actor = actor_class.remote(self._bundle, max(1, int(slot.cpus)))
                thread = threading.Thread(target=self._drive_actor, args=(slot, actor), daemon=True)
                self._workers[slot] = _Worker(actor, thread)
                thread.start()
        if self._ready:
            self._waiting_since = time.monotonic()
        elif time.monotonic() - self._waiting_since > 120:
            self._waiting_since = time.monotonic()
            logger.warning("Still waiting for a Ray worker: no node is free, or files are being copied.")

    def _drive_actor(self, slot: Slot, actor: Any) -> None:
        """Set up one actor and feed it jobs until it dies or the pool closes. Runs in a driver thread."""
        try:
            self._prepare(slot, actor)
            self._ready.add(slot)
            self._failed_starts[slot.node] = 0
            while not self._closing.is_set():
                with suppress(queue.Empty):
                    self._run(actor, self._jobs.get(timeout=0.2))
        except self._ray.exceptions.RayError as error:
            if slot not in self._ready:
                self._failed_starts[slot.node] += 1
                self._last_failure = str(error)
        except Exception as error:
            self._events.put(error)
        finally:
            self._ready.discard(slot)
            if not self._closing.is_set():
                self._ray.kill(actor)

    def _get(self, reference: Any) -> Any:
        """Gives up when the study closes, so that no thread is inside Ray as it shuts down."""
        while not self._closing.is_set():
            with suppress(self._ray.exceptions.GetTimeoutError):
                return self._ray.get(reference, timeout=0.2)
        raise TunestreamError("The study has closed.")

    def _prepare(self, slot: Slot, actor: Any) -> None:
        self._get(actor.ping.remote())
        with self._copy_locks[slot.node]:  # The workers of a node share one copy.
            for file in self._get(actor.missing_files.remote()):
                for offset, chunk in file.chunks():
                    self._get(actor.write_chunk.remote(file, offset, chunk))
        if error := self._get(actor.load.remote(self._objective, logs.driver_level())):
            raise error

    def _run(self, actor: Any, job: Job) -> None:
        try:
            self._get(actor.ping.remote())
        except self._ray.exceptions.RayError:
            self._jobs.put(job)  # It died while idle, which is no fault of this job.
            raise
        pickled = serialisation.dumps(replace(job, checkpoint=job.checkpoint and job.checkpoint.in_memory()))
        try:
            self._get(actor.start.remote(pickled))
            event = None
            while not isinstance(event, Outcome | Damaged | TunestreamError):
                self._events.put(event := self._get(actor.next_event.remote()))
        except self._ray.exceptions.RayError as error:
            self._events.put(Lost(job.trial, f"Its Ray worker or node died ({type(error).__name__})."))
            raise

    def close(self) -> None:
        self._closing.set()
        with self._connection:
            for actor, thread in self._workers.values():
                thread.join(10)
                self._ray.kill(actor)
            self._workers.clear()
