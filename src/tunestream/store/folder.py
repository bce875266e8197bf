"""A study's folder, open for writing."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from tunestream import wording
from tunestream.errors import InputError, TunestreamError
from tunestream.refusal import ChangedStudyError
from tunestream.store import checkpoint
from tunestream.store.checkpoint_store import CheckpointStore
from tunestream.store.database import Database
from tunestream.store.differences import differences
from tunestream.store.disk import disk_full_error, is_disk_full, write_whole
from tunestream.store.facts import StudyFacts
from tunestream.store.lock import FolderLock, check_contents, this_process
from tunestream.store.result import Result
from tunestream.urls import redact


class StudyFolder:
    """Opens or creates the study at `path`, and holds its lock. Without a path, the study lives in memory.

    With `plain`, checkpoints are safetensors and nothing is ever unpickled. `started` is the
    `time.monotonic()` at which this command began.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, *, plain: bool = False, started: float | None = None
    ) -> None:
        self._started = time.monotonic() if started is None else started
        self.path = None if path is None else _absolute(path)
        self.plain = plain
        self._study: Mapping[str, Any] = {}
        self._lock = None
        with ExitStack() as undo:
            if self.path:
                check_contents(self.path)
                self._lock = FolderLock(self.path)
                undo.callback(self._lock.release)
            self.database = Database(self.path and self.path / "study.db", create=True)
            undo.callback(self.database.close)
            self.facts = StudyFacts(self.database)
            self._take_over()
            undo.pop_all()

    def _take_over(self) -> None:
        with self.database.transaction():
            if self.database.is_empty():  # No trial rests on what an earlier start chose.
                self.database.clear("facts")
            self._earlier_seconds = self.facts.seconds or 0.0
            if self.facts.plain not in (None, self.plain):
                makers = ("tunestream run", "tune()")
                raise InputError(
                    f"{self.path} holds a study made by {makers[self.plain]}, "
                    f"which {makers[not self.plain]} cannot continue. Choose another folder for out."
                )
            self.facts.plain, self.facts.owner = self.plain, this_process()
        self.checkpoints = CheckpointStore(
            self.database, self.path and self.path / "checkpoints", plain=self.plain
        )
        self.checkpoints.sweep()

    @staticmethod
    def check(path: str | os.PathLike[str]) -> None:
        """Refuse a folder with other files, a newer format or a running study, before any slow work."""
        folder = _absolute(path)
        check_contents(folder)
        if (folder / "study.db").exists():
            FolderLock(folder).release()

    @property
    def seconds(self) -> float:
        """The time of this command so far, and of the earlier ones on this study."""
        return self._earlier_seconds + time.monotonic() - self._started

    def agree(self, identity: Mapping[str, Any], study: Mapping[str, Any] | None = None) -> None:
        """Store `identity`, or refuse the study if it differs. Only the given top-level keys are compared.

        `study` has the study file's keys, so that a refusal can name files.
        """
        self._study = study or self._study
        if changes := self.differences(identity):
            raise self.changed(changes)
        if identity.keys() - (stored := self.facts.identity).keys():
            self.facts.identity = stored | dict(identity)

    def differences(self, identity: Mapping[str, Any]) -> list[str]:
        described = self.facts.description
        studies = described.study if described else {}, self._study
        given, name = json.loads(json.dumps(identity)), wording.short_path(self.path or Path())
        return list(differences(self.facts.identity, given, studies, name))

    def changed(self, changes: list[str], *, teaches: bool = True) -> InputError:
        scored = any(segment.value is not None for segment in self.database.segments())
        return ChangedStudyError(self.path, changes, not self.plain, teaches and scored)

    def restore(self, trial: int, /, **objects: Any) -> None:
        """Load some or all of the objects in a trial's checkpoint."""
        saved = self.checkpoints.get(trial)
        if saved is None or not saved.is_sound():
            raise TunestreamError(
                f"The checkpoint of trial {trial} is missing or damaged.\n"
                "Run the same command to train it again."
            )
        checkpoint.load(saved, objects, plain=self.plain, partly=True)

    def records(self, trial: int) -> dict[str, Any]:
        """The latest value of each of a trial's records."""
        return {key: value for done in self.database.segments(trial) for key, value in done.records.items()}

    def result(self) -> Result:
        return Result(self.database, self.path, seconds=self.seconds)

    def write_result(self) -> Result:
        result = self.result()
        self.facts.seconds = result.seconds
        if self.path:
            write_whole(self.path / "result.json", f"{result.to_json()}\n".encode())
        return result

    def close(self) -> None:
        """A study that never started a trial leaves nothing behind."""
        unused = False
        try:
            if self.path:
                self.checkpoints.sweep()
                unused = self.database.is_empty()
        finally:
            self.checkpoints.close()
            self.database.close()
            if self.path and self._lock:
                self._lock.release(leave_nothing=unused and _remove_study(self.path))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            refused = isinstance(error, InputError)
            if error and self.path and not (refused and (self.facts.seconds or 0.0) == self._earlier_seconds):
                with suppress(TunestreamError, OSError):  # The first error is the one to show.
                    self.write_result()
        finally:
            self.close()
        if isinstance(error, Exception) and not isinstance(error, TunestreamError) and is_disk_full(error):
            raise disk_full_error(error, self.path) from error


def _absolute(path: str | os.PathLike[str]) -> Path:
    if "://" in str(path):
        raise InputError(f"A study's folder must be local, and {redact(str(path))} is a URL. Give a path.")
    return Path(path).expanduser().absolute()


def _remove_study(path: Path) -> bool:
    """study.db marks the folder as ours, so it stays while anything else does."""
    (path / "result.json").unlink(missing_ok=True)
    with suppress(OSError):
        (path / "checkpoints").rmdir()
    if {entry.name for entry in path.iterdir()} - {"study.db", ".lock"}:
        return False
    (path / "study.db").unlink(missing_ok=True)
    return True
