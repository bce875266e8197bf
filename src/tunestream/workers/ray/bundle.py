"""The files that a node needs: the objective's data, and the user's own modules.

Ray's `runtime_env` cannot replace this. It refuses uploads of 512 MiB or more, and takes local files only in
`ray.init()`, so it cannot send even modules over a connection that the user's program has opened.
"""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tunestream.errors import InputError

CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True)
class BundledFile:
    path: Path
    size: int
    modified: int

    @classmethod
    def from_path(cls, path: Path) -> "BundledFile":
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns)

    def matches(self, path: Path) -> bool:
        try:
            found = BundledFile.from_path(path)
        except OSError:
            return False
        return (found.size, found.modified) == (self.size, self.modified)

    def chunks(self) -> Iterator[tuple[int, bytes]]:
        with self.path.open("rb") as file:
            for offset in range(0, max(1, self.size), CHUNK_BYTES):
                yield offset, file.read(CHUNK_BYTES)


@dataclass(frozen=True)
class FileBundle:
    roots: list[Path]
    """The files and folders that the objective named."""
    files: list[BundledFile]
    import_paths: list[Path]
    working_folder: Path

    @classmethod
    def for_objective(cls, objective: object, extra: Iterable[Path]) -> "FileBundle":
        roots = [*(named() if callable(named := getattr(objective, "files", None)) else ()), *extra]
        if missing := [root for root in roots if not root.exists()]:
            raise InputError(f"{missing[0]} should go to the Ray nodes, but does not exist. Check the path.")
        import_paths = _import_paths(objective)
        paths = {path for root in roots for path in _walk(_absolute(root))} | set(_user_modules(import_paths))
        return cls(roots, [BundledFile.from_path(path) for path in sorted(paths)], import_paths, Path.cwd())

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self.files).encode()).hexdigest()[:16]

    def is_available(self) -> bool:
        """Whether this node already has every file, as on the driver's machine or a shared file system."""
        return all(file.matches(file.path) for file in self.files)

    def local_path(self, path: Path, mirror: Path | None) -> Path:
        """Where this node has `path`. Copies mirror the driver's folder tree, so relative paths work."""
        path = Path(os.path.normpath(self.working_folder / path))
        return mirror / path.relative_to(path.anchor) if mirror else path


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _walk(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
        yield from (path for name in names if (path := Path(folder, name)).is_file())


def _import_paths(objective: object) -> list[Path]:
    """The folders of the user's code: the objective's, the script's and the working one."""
    folders = []
    function = getattr(objective, "func", objective)  # Through functools.partial.
    for name in (getattr(function, "__module__", None) or "", "__main__"):
        spec = getattr(sys.modules.get(name), "__spec__", None)  # Under `python -m`, it has the real name.
        package = (spec.name if spec else name).partition(".")[0]
        package = package if package in sys.modules else name
        if package != "tunestream" and (file := getattr(sys.modules.get(package), "__file__", None)):
            path = _absolute(file)
            folders.append(path.parents[path.name == "__init__.py"])
    installed, commands = {"site-packages", "dist-packages"}, Path(sysconfig.get_path("scripts"))
    folders = [folder for folder in folders if folder != commands]
    return [folder for folder in dict.fromkeys([*folders, Path.cwd()]) if not installed & set(folder.parts)]


def _user_modules(import_paths: list[Path]) -> Iterator[Path]:
    """Every module beside the script, imported yet or not, and the packages there that are in use."""
    for folder in import_paths:
        yield from (path for path in folder.glob("*.py") if path.is_file())
        for entry in folder.iterdir():
            paths = getattr(sys.modules.get(entry.name), "__path__", ())
            if entry.name != "tunestream" and entry in map(_absolute, paths):
                yield from (path for path in _walk(entry) if path.suffix == ".py")
