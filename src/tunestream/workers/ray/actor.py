"""One worker on a node. The driver pushes files to it, then jobs, and pulls its events."""

import os
import queue
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunestream.errors import TunestreamError
from tunestream.workers import remote, resources
from tunestream.workers.ray.bundle import BundledFile, FileBundle


class Actor:
    def __init__(self, bundle: FileBundle, threads: int) -> None:
        import ray
        from threadpoolctl import threadpool_limits

        os.environ.update(resources.thread_limits(threads))
        threadpool_limits(int(os.environ["OMP_NUM_THREADS"]))  # NumPy has read the variables already.
        context = ray.get_runtime_context()
        session = Path(context.get_temp_dir(), context.get_session_name())
        self._bundle = bundle
        self._mirror = (
            None if bundle.is_available() else session / "tunestream" / context.get_node_id()[:8] / bundle.key
        )
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._jobs: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def missing_files(self) -> list[BundledFile]:
        return [
            file
            for file in self._bundle.files
            if not file.matches(self._bundle.local_path(file.path, self._mirror))
        ]

    def write_chunk(self, file: BundledFile, offset: int, chunk: bytes) -> None:
        path = self._bundle.local_path(file.path, self._mirror)
        part = path.with_name(f".{path.name}.part")
        path.parent.mkdir(parents=True, exist_ok=True)
        with part.open("ab" if offset else "wb") as copy:
            copy.write(chunk)
        if offset + len(chunk) >= file.size:
            os.utime(part, ns=(file.modified, file.modified))
            part.replace(path)

    def load(self, pickled: bytes, log_level: int) -> TunestreamError | None:
        bundle, mirror = self._bundle, self._mirror
        folder = bundle.local_path(bundle.working_folder, mirror)
        if mirror:
            folder.mkdir(parents=True, exist_ok=True)
        if folder.is_dir():
            os.chdir(folder)
        sys.path[:0] = [str(bundle.local_path(path, mirror)) for path in bundle.import_paths]
        self._runner = remote.Runner(self._events.put, log_level)
        error = self._runner.load(pickled)
        if not error and mirror and hasattr(self._runner.objective, "relocate"):
            self._runner.objective.relocate({root: bundle.local_path(root, mirror) for root in bundle.roots})
        # One thread for all jobs: torch keeps some settings, such as flushing denormals, by thread.
        threading.Thread(target=self._serve, daemon=True).start()
        return error

    def ping(self, seconds: float = 0) -> None:
        time.sleep(seconds)

    def start(self, pickled_job: bytes) -> None:
        self._jobs.put(pickled_job)

    def _serve(self) -> None:
        try:
            self._runner.serve(lambda waits: self._jobs.get() if waits or not self._jobs.empty() else None)
        finally:  # An error ends a worker here as it does a local one.
            os._exit(1)

    def next_event(self) -> Any:
        """None after a short wait, since another job may be due to start."""
        with suppress(queue.Empty):
            return self._events.get(timeout=0.1)
