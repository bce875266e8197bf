"""One checkpoint: a trial's objects and random state at one step, as a file or as bytes."""

import hashlib
import io
import pickle
import secrets
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import xxhash

from tunestream.errors import InputError
from tunestream.store import objects as states
from tunestream.store.disk import flush


@dataclass(frozen=True)
class Checkpoint:
    step: int
    size: int
    digest: str
    content: bytes | Path

    def is_sound(self) -> bool:
        try:
            return _digest(self.content) == self.digest
        except OSError:
            return False

    def in_memory(self) -> "Checkpoint":
        """For a worker on another machine. A missing file arrives as a damaged one."""
        try:
            content = self.content.read_bytes() if isinstance(self.content, Path) else self.content
        except OSError:
            content = b""
        return replace(self, content=content)


def save(
    objects: Mapping[str, Any], random_state: Any, step: int, *, plain: bool, folder: Path | None
) -> Checkpoint:
    """Write a new file in `folder`, for the driver to rename. Without a folder, keep the bytes."""
    state = {
        "objects": {name: states.state_of(value) for name, value in objects.items()},
        "random": random_state,
    }
    path = folder and folder / f"{secrets.token_hex(8)}.part"
    try:
        if plain:
            from tunestream.store.plain import write

            content = write(state, path)
        else:
            with path.open("wb") if path else io.BytesIO() as file:
                _pickle(state, objects, file)
                content = file.getvalue() if isinstance(file, io.BytesIO) else Path(file.name)
        if path:
            flush(path)
    except BaseException:
        if path:
            path.unlink(missing_ok=True)
        raise
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    return Checkpoint(step, size, _digest(content), content)


def load(checkpoint: Checkpoint, objects: Mapping[str, Any], *, plain: bool, partly: bool = False) -> Any:
    """Restore `objects` in place, and return the random state. With `partly`, some may be left out."""
    content = checkpoint.content
    if plain:
        from tunestream.store.plain import read

        state = read(content)
    else:
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
            state = _Unpickler(file, objects).load()
    saved = state["objects"]
    if objects.keys() - saved.keys() or (not partly and saved.keys() - objects.keys()):
        raise InputError(
            f"The checkpoint holds {sorted(saved)}, but {sorted(objects)} were passed.\n"
            "Pass the same names to trial.steps() every time; if the objective has changed, use a new folder."
        )
    for name, value in objects.items():
        states.load_state(value, saved[name])
    return state["random"]


def _digest(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return xxhash.xxh3_64_hexdigest(content)
    with content.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _pickle(state: Any, objects: Mapping[str, Any], file: IO[bytes]) -> None:
    if not objects:
        pickle.dump(state, file, protocol=5)
        return
    try:
        _pickler(pickle.Pickler, file, objects).dump(state)
    except (pickle.PicklingError, AttributeError, TypeError):
        # Only now: loading what cloudpickle wrote rewrites the classes of the user's script.
        import cloudpickle

        file.seek(0)
        file.truncate()
        try:
            _pickler(cloudpickle.Pickler, file, objects).dump(state)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"Cannot save the objects {sorted(objects)} of trial.steps(): {error}.\n"
                "Leave that part out, or give its owner state_dict() and load_state_dict()."
            ) from error


def _pickler(base: Any, file: IO[bytes], objects: Mapping[str, Any]) -> Any:
    names = {id(value): name for name, value in objects.items() if value is not None}

    class Pickler(base):  # type: ignore[misc]
        def persistent_id(self, value: object) -> str | None:
            """Save a reference to another passed object by its name, so that it is not copied."""
            if "DataLoader" in type(value).__name__:
                states.refuse_plain_loader(" or ".join(objects), value)
            return names.get(id(value))

    return Pickler(file, protocol=5)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], objects: Mapping[str, Any]) -> None:
        super().__init__(file)
        self._objects = objects

    def persistent_load(self, name: str) -> Any:
        return self._objects.get(name)

    def find_class(self, module: str, name: str) -> Any:
        is_storage = (module, name) == ("torch.storage", "_load_from_bytes")
        return _storage_from if is_storage else super().find_class(module, name)


def _storage_from(content: bytes) -> Any:
    """A tensor's memory, on its device, or on the CPU where this machine has no such device."""
    import torch

    def place(storage: Any, location: str) -> Any:
        with suppress(RuntimeError):
            return torch.serialization.default_restore_location(storage, location)
        return storage

    return torch.load(io.BytesIO(content), map_location=place, weights_only=False)
