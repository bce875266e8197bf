"""Writes that survive a power cut, and the error for a disk with no room."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunestream.errors import TunestreamError

# SQLite, safetensors and Arrow report a full disk in their own exception classes, without an errno.
_FULL_DISK_WORDS = (
    "no space left on device",
    "database or disk is full",
    "disk quota exceeded",
    "os error 27",
)


class DiskFullError(TunestreamError):
    """Stops the study. It is no fault of the trial that met it."""


def is_disk_full(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and id(error) not in seen:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return True
        if any(words in str(error).lower() for words in _FULL_DISK_WORDS):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


def disk_full_error(error: BaseException, place: Path | None) -> DiskFullError:
    where = getattr(error, "filename", None) or place
    return DiskFullError(
        f"The disk is full{f' at {where}' if where else ''}: {getattr(error, 'strerror', None) or error}.\n"
        "Make room or set a lower checkpoint_limit, then run the same command: "
        "a study with a folder goes on where it stopped."
    )


@contextmanager
def naming_a_full_disk(place: Path | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_disk_full(error) and not isinstance(error, TunestreamError):
            raise disk_full_error(error, place) from error
        raise


def flush(path: Path) -> None:
    """Force a file, or the names in a folder, onto the disk."""
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems can't.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_whole(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new, never a part."""
    part = path.with_name(f".{path.name}.part")
    with naming_a_full_disk(path):
        try:
            part.write_bytes(content)
            flush(part)
            part.replace(path)
        finally:
            part.unlink(missing_ok=True)


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. A new file shows the mode to give them."""
    (probe := folder / ".mode").touch()
    for file in folder.glob("*.safetensors"):
        shutil.copymode(probe, file)
    probe.unlink()
