"""The files that a command reads, so that trials from before and after an edit never compete."""

import ast
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tunestream.credentials import hide, may_name_a_credential
from tunestream.store.folder import StudyFolder

SCRIPTS = (".py", ".sh", ".bash", ".R", ".jl")
CONFIGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_BYTES = 2**22
"""A larger file is known by its size and its start."""


def files_behind(words: Iterable[str], cwd: str) -> list[str]:
    """The files that `words` name, as paths or modules, and all that those scripts name or import."""
    found: dict[str, None] = {}
    waiting = [path for word in words for path in (Path(cwd, word), *_modules(word, [Path(cwd)]))]
    roots = [Path(cwd), *(path.parent for path in waiting if path.suffix == ".py")]
    while waiting:
        if (name := os.path.normpath(path := waiting.pop())) in found or not os.path.isfile(name):
            continue
        found[name] = None
        if path.suffix in SCRIPTS:
            with suppress(OSError):
                waiting += _named_in(path, list(dict.fromkeys([*roots, path.parent])))
    return sorted(found)


def _named_in(script: Path, roots: list[Path]) -> Iterator[Path]:
    text, is_python = script.read_text("utf-8-sig", "replace"), script.suffix == ".py"
    for word in re.findall(r"[\w./-]+", text):
        if word.endswith(CONFIGS if is_python else CONFIGS + SCRIPTS):
            yield from (root / word for root in roots)
    for folder in re.findall(r"""config_path=["']([\w./-]*\w)["']""", text):  # Hydra's.
        yield from (script.parent / folder).rglob("*.yaml")
    for module in () if is_python else re.findall(r"-m +([\w.]+)", text):
        yield from _modules(module, roots)
    with suppress(SyntaxError, ValueError, IndexError):
        for node in ast.walk(ast.parse(text)) if is_python else ():
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module, level = getattr(node, "module", None), getattr(node, "level", 0)
                places = [script.joinpath(*[".."] * level)] if level else roots
                yield from _modules(f"{module}.{alias.name}" if module else alias.name, places)


def _modules(name: str, roots: list[Path]) -> Iterator[Path]:
    """The files in which the module `name` and its parent packages may be."""
    parts = name.split(".") if re.fullmatch(r"[\w*]+(\.[\w*]+)*", name) else []
    for root in roots:
        for end in range(1, len(parts) + 1):
            base = os.path.normpath(root.joinpath(*parts[:end]))
            yield from (Path(base + rest) for rest in (".py", "/__init__.py", "/__main__.py"))


def digests(files: Iterable[str]) -> dict[str, str]:
    """A hash of each file without its credentials, so that a new token is no edit."""
    found = {}
    for file in files:
        if not file.endswith(SCRIPTS + CONFIGS) and may_name_a_credential(os.path.basename(file)):
            continue
        with suppress(OSError), open(file, "rb") as opened:
            content, size = opened.read(_BYTES), os.path.getsize(file)
            text = hide(content.decode("latin-1")).encode() if size < 2**18 else b"%d %s" % (size, content)
            found[file] = hashlib.sha256(text).hexdigest()[:16]
    return found


def edited(before: Mapping[str, str]) -> list[str]:
    now = digests(before)
    return [file for file in before if now.get(file) != before[file]]


class StoredFiles:
    """A study's digests, by path from `cwd`. A file that the command writes has None."""

    def __init__(self, folder: StudyFolder, files: list[str], cwd: str, has_reported: bool) -> None:
        """Refuses a study that has scores from other versions of the files."""
        self._facts, self._cwd = folder.facts, cwd
        self._stored: dict[str, str | None] = folder.facts.identity.get("files", {}) if has_reported else {}
        stored = {file: self._stored.get(os.path.relpath(file, cwd), "") for file in files}
        self.digests = digests(file for file in files if stored[file] is not None)
        if changed := [file for file, digest in self.digests.items() if stored[file] not in ("", digest)]:
            raise folder.changed([f"{file} has changed." for file in changed])
        # Which of the others the command writes is known only afterwards.
        self._store({file: digest for file, digest in self.digests.items() if file.endswith(SCRIPTS)})

    def settle(self, files: list[str], kept: tuple[str, ...]) -> None:
        """Mark new and changed files as the command's output, except those with a suffix in `kept`."""
        written = {file for file in edited(self.digests) if not file.endswith(kept)}
        appeared = digests(set(files) - self.digests.keys())
        self._store(self.digests | dict.fromkeys([*written, *appeared]))

    def _store(self, files: Mapping[str, str | None]) -> None:
        self._stored |= {os.path.relpath(file, self._cwd): digest for file, digest in files.items()}
        self._facts.identity = self._facts.identity | {"files": self._stored}
