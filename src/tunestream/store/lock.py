"""Whether a folder can hold a study, and the lock that gives it one writer."""

import json
import os
import socket
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from tunestream.errors import InputError
from tunestream.store.database import Database, refuse_newer
from tunestream.store.disk import naming_a_full_disk
from tunestream.store.facts import StudyFacts

_LOCK = ".lock"
_HARMLESS = {_LOCK, "study.db-journal", ".DS_Store", ".gitkeep", ".ipynb_checkpoints", "lost+found"}


def check_format(path: Path) -> None:
    """Refuse a newer format by its result.json, since it may have no study.db."""
    try:
        version = json.loads((path / "result.json").read_bytes())["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    refuse_newer(version, path)


def check_contents(path: Path) -> None:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, and a study needs a folder. Choose another name for out.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {existing}. Choose another folder for out.")
    if existing != path:
        return
    check_format(path)
    names = {entry.name for entry in path.iterdir()} - _HARMLESS
    if "study.db" in names:
        Database(path / "study.db").close()
    is_study = "study.db" in names and (path / "study.db").stat().st_size
    if not is_study and (others := sorted(names - {"study.db"})):
        listed = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
        raise InputError(
            f"{path} holds other files ({listed}) and no study, so it is left as it is.\n"
            "Choose a new or empty folder for out."
        )


def this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid()}


class FolderLock:
    """The operating system's lock, which ends with its process however that ends."""

    def __init__(self, path: Path, patience: float = 2.0) -> None:
        from filelock import FileLock, Timeout

        self._path = path
        self._made = [folder for folder in (path, *path.parents) if not folder.exists()]
        self._lock = FileLock(path / _LOCK, thread_local=False)
        try:
            with naming_a_full_disk(path):
                path.mkdir(parents=True, exist_ok=True)
                # `status` holds it for an instant, and a killed process takes a moment to end.
                self._lock.acquire(timeout=patience)
        except Timeout:
            raise InUseError(
                f"{path} is in use by {_owner(path)}.\n"
                f"Wait for it, stop it, or choose another folder. To watch it: tunestream status {path}"
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write in {path}: {error.strerror}. Choose another folder for out."
            ) from None

    def release(self, *, leave_nothing: bool = False) -> None:
        if leave_nothing:
            with suppress(OSError):
                (self._path / _LOCK).unlink()
        self._lock.release()
        for folder in self._made if leave_nothing else ():
            with suppress(OSError):
                folder.rmdir()


class InUseError(InputError):
    """Another process writes to the folder."""


def is_in_use(path: Path) -> bool:
    try:
        if (path / _LOCK).exists():
            FolderLock(path, patience=0).release()
    except InputError as error:
        return isinstance(error, InUseError)
    return False


def _owner(path: Path) -> str:
    with suppress(Exception), closing(Database(path / "study.db")) as database:
        return "process {pid} on {host}".format(**StudyFacts(database).owner)
    return "another process"
