"""The checkpoints of a study: for each trial its latest, and with `keep="best"` perhaps an earlier one."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tunestream.store.checkpoint import Checkpoint
from tunestream.store.database import Database
from tunestream.store.disk import flush, naming_a_full_disk, write_whole

MEMORY_LIMIT = 256 * 2**20
"""A study with no folder holds so many bytes of checkpoints in memory, and the rest in temporary files."""

_OURS = re.compile(r"trial--?\d+-\w+\.(pickle|safetensors)|.*\.part|\.tmp\w+")


def earlier_slot(trial: int) -> int:
    """The number under which a trial's best checkpoint is stored, while that is not its latest."""
    return -1 - trial


class CheckpointStore:
    def __init__(self, database: Database, folder: Path | None, *, plain: bool) -> None:
        self._database, self.folder, self.plain = database, folder, plain
        self._overflow: tempfile.TemporaryDirectory[str] | None = None
        self._discarded: list[Checkpoint] = []
        self._held: dict[int, Checkpoint] = {}
        if folder:
            for trial, step, size, digest in database.execute("SELECT * FROM checkpoints"):
                self._held[trial] = Checkpoint(step, size, digest, folder / self._name(trial, digest))
        self.size = sum(checkpoint.size for checkpoint in self._held.values())

    def _name(self, trial: int, digest: str) -> str:
        # The digest comes from study.db, which must not be able to name a file elsewhere.
        return f"trial-{int(trial)}-{int(digest, 16):016x}.{'safetensors' if self.plain else 'pickle'}"

    def get(self, trial: int) -> Checkpoint | None:
        return self._held.get(trial)

    def kept(self, trial: int) -> Checkpoint | None:
        """The one that its value belongs to."""
        return self.get(earlier_slot(trial)) or self.get(trial)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A new file is in place before its row is committed, and an old one goes only afterwards."""
        with self._database.transaction():
            yield
        while self._discarded:
            if isinstance(path := self._discarded.pop().content, Path):
                path.unlink(missing_ok=True)

    def put(self, trial: int, checkpoint: Checkpoint) -> None:
        self.drop_one(trial)
        checkpoint = self._held[trial] = self._place(trial, checkpoint)
        self._discarded = [old for old in self._discarded if old.content != checkpoint.content]
        self.size += checkpoint.size
        row = (trial, checkpoint.step, checkpoint.size, checkpoint.digest)
        self._database.execute("INSERT INTO checkpoints VALUES (?, ?, ?, ?)", *row)

    def drop(self, trial: int) -> None:
        self.drop_one(trial)
        self.drop_one(earlier_slot(trial))

    def drop_one(self, trial: int) -> None:
        if checkpoint := self._held.pop(trial, None):
            self._discarded.append(checkpoint)
            self.size -= checkpoint.size
            self._database.execute("DELETE FROM checkpoints WHERE trial = ?", trial)

    def discard(self, checkpoint: Checkpoint) -> None:
        """For one that a worker wrote and nobody will need."""
        self._discarded.append(checkpoint)

    def _place(self, trial: int, checkpoint: Checkpoint) -> Checkpoint:
        folder, content = self.folder, checkpoint.content
        if folder is None:
            if self.size + checkpoint.size <= MEMORY_LIMIT:
                return checkpoint
            self._overflow = self._overflow or tempfile.TemporaryDirectory(prefix="tunestream-")
            folder = Path(self._overflow.name)
        path = folder / self._name(trial, checkpoint.digest)
        with naming_a_full_disk(path):
            if isinstance(content, Path):
                content.replace(path)
            else:
                write_whole(path, content)
            flush(folder)
        return replace(checkpoint, content=path)

    def sweep(self) -> None:
        """Delete the files that a killed study left without a row."""
        if self.folder and self.folder.is_dir():
            rows = self._database.execute("SELECT trial, digest FROM checkpoints")
            listed = {self._name(*row) for row in rows}
            for path in self.folder.iterdir():
                if path.name not in listed and _OURS.fullmatch(path.name):
                    path.unlink(missing_ok=True)

    def close(self) -> None:
        self._held.clear()
        if self._overflow:
            self._overflow.cleanup()
