"""Keeps an actor in every place that the cluster has for one, as nodes join and leave."""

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

from tunestream.errors import TunestreamError
from tunestream.workers import relay, transfer
from tunestream.workers.execution import Objective
from tunestream.workers.messages import Damaged, Job, Listener, Lost, Outcome
from tunestream.workers.ray.actor import Actor
from tunestream.workers.ray.bundle import FileBundle
from tunestream.workers.ray.cluster import connected

logger = logging.getLogger(__name__)

FAILED_STARTS = 3
"""A node is given up once so many of its workers died before they were ready."""


@dataclass(frozen=True)
class Place:
    node: str
    index: int
    cpus: float = field(compare=False)
    gpus: float = field(compare=False)


def places(nodes: Sequence[dict[str, Any]], count: int) -> list[Place]:
    """A place for each GPU, or without GPUs for each node. A `count` above 1 is spread evenly."""
    usable = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    usable = [node for node in usable if node["Resources"].get("GPU")] or usable
    units = [max(1, int(node["Resources"].get("GPU", 0))) for node in usable]
    each = max(1, math.ceil(count / max(1, sum(units))))
    found = []
    for node, unit in zip(usable, units, strict=True):
        # Rounded down: Ray counts in ten-thousandths, and the shares must not add up to more than there is.
        cpus = node["Resources"]["CPU"] / (unit * each)
        cpus = math.floor(cpus) or math.floor(cpus * 1000) / 1000
        gpus = math.floor(1000 / each) / 1000 if node["Resources"].get("GPU") else 0
        found += [Place(node["NodeID"], index, cpus, gpus) for index in range(unit * each)]
    return sorted(found, key=lambda place: (place.index, place.node))


class RayWorkers:
    def __init__(self, objective: Objective, address: str, count: int, files: Sequence[Path] = ()) -> None:
        self._objective, self._count = transfer.pack(objective), count
        self._bundle = FileBundle.for_objective(objective, files)
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._crew: dict[Place, tuple[Any, threading.Thread]] = {}
        self._ready: set[Place] = set()
        self._failed_starts: Counter[str] = Counter()
        self._last_failure = ""
        self._shipping: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._shown: set[relay.LogLine] = set()
        self._closing = threading.Event()
        self._staffed_at, self._manned_at = -math.inf, time.monotonic()
        self._connection = ExitStack()
        self._ray = self._connection.enter_context(connected(address))

    @property
    def capacity(self) -> int:
        return max(1, len(self._ready))

    def submit(self, job: Job) -> None:
        self._jobs.put(replace(job, folder=None))

    def wait(self, listener: Listener, seconds: float) -> None:
        if time.monotonic() - self._staffed_at >= 1:
            self._staff()
            self._staffed_at = time.monotonic()
        try:
            event = self._events.get(timeout=seconds)
        except queue.Empty:
            return
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, relay.LogLine):
            relay.show_once(event, self._shown)
        else:
            listener(event)

    def _staff(self) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._crew = {place: member for place, member in self._crew.items() if member[1].is_alive()}
        found = places(self._ray.nodes(), self._count)
        sound = [place for place in found if self._failed_starts[place.node] < FAILED_STARTS]
        if found and not sound:
            raise TunestreamError(f"No worker starts on the Ray cluster:\n{self._last_failure}")
        for place in sound:
            if place not in self._crew and (self._count == 1 or len(self._crew) < self._count):
                options = {"num_cpus": place.cpus, "num_gpus": place.gpus, "max_restarts": 0}
                strategy = NodeAffinitySchedulingStrategy(place.node, soft=False)
                kind = self._ray.remote(Actor).options(scheduling_strategy=strategy, **options)
                actor = kind.remote(self._bundle, max(1, int(place.cpus)))
                self._crew[place] = (
                    actor,
                    threading.Thread(target=self._attend, args=(place, actor), daemon=True),
                )
                self._crew[place][1].start()
        if self._ready:
            self._manned_at = time.monotonic()
        elif time.monotonic() - self._manned_at > 120:
            self._manned_at = time.monotonic()
            logger.warning("Still waiting for a Ray worker: no node is free, or files are being copied.")

    def _attend(self, place: Place, actor: Any) -> None:
        """The whole life of one actor, in a thread of the driver."""
        try:
            self._prepare(place, actor)
            self._ready.add(place)
            self._failed_starts[place.node] = 0
            while not self._closing.is_set():
                with suppress(queue.Empty):
                    self._run(actor, self._jobs.get(timeout=0.2))
        except self._ray.exceptions.RayError as error:
            if place not in self._ready:
                self._failed_starts[place.node] += 1
                self._last_failure = str(error)
        except Exception as error:
            self._events.put(error)
        finally:
            self._ready.discard(place)
            if not self._closing.is_set():
                self._ray.kill(actor)

    def _get(self, reference: Any) -> Any:
        """Gives up when the study closes, so that no thread is inside Ray as it shuts down."""
        while not self._closing.is_set():
            with suppress(self._ray.exceptions.GetTimeoutError):
                return self._ray.get(reference, timeout=0.2)
        raise TunestreamError("The study has closed.")

    def _prepare(self, place: Place, actor: Any) -> None:
        self._get(actor.ping.remote())
        with self._shipping[place.node]:  # The workers of a node share one copy.
            for file in self._get(actor.missing.remote()):
                for offset, chunk in file.chunks():
                    self._get(actor.receive.remote(file, offset, chunk))
        if error := self._get(actor.load.remote(self._objective, relay.driver_level())):
            raise error

    def _run(self, actor: Any, job: Job) -> None:
        try:
            self._get(actor.ping.remote())
        except self._ray.exceptions.RayError:
            self._jobs.put(job)  # It died while idle, which is no fault of this job.
            raise
        packed = transfer.pack(replace(job, checkpoint=job.checkpoint and job.checkpoint.in_memory()))
        try:
            self._get(actor.start.remote(packed))
            event = None
            while not isinstance(event, Outcome | Damaged | TunestreamError):
                self._events.put(event := self._get(actor.next_event.remote()))
        except self._ray.exceptions.RayError as error:
            self._events.put(Lost(job.trial, f"Its Ray worker or node died ({type(error).__name__})."))
            raise

    def close(self) -> None:
        self._closing.set()
        with self._connection:
            for actor, thread in self._crew.values():
                thread.join(10)
                self._ray.kill(actor)
            self._crew.clear()
