"""Users' functions, named as `module:function` or `path/to/file.py:function`."""

import hashlib
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from tunestream.errors import InputError

Function = str | Callable[..., Any]


def anchor(reference: str, folder: Path) -> str:
    """Spell out the file where `folder` holds the module, so that the name works from anywhere."""
    module, _, name = reference.rpartition(":")
    stem = module.replace(".", "/")
    files = (
        [folder / module]
        if module.endswith(".py")
        else [folder / f"{stem}.py", folder / stem / "__init__.py"]
    )
    return next((f"{file.resolve()}:{name}" for file in files if module and file.is_file()), reference)


def package_of(file: Path) -> Path | None:
    """The outermost package that holds `file`."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    return packages[-1] if packages else None


def load_function(reference: Function) -> Callable[..., Any]:
    if callable(reference):
        return reference
    place, _, name = anchor(reference, Path.cwd()).rpartition(":")
    if not place or not name:
        raise InputError(f'"{reference}" names no function. Write it as module:function.')
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else import_module(place)
    except Exception as error:
        raise InputError(
            f'Cannot import "{place}" for "{reference}": {type(error).__name__}: {error}\n'
            "The module must import cleanly, and lie beside the study file or be installed."
        ) from error
    try:
        function: Callable[..., Any] = attrgetter(name)(module)
    except AttributeError:
        raise InputError(f'{place} has no function "{name}". Check the name after the colon.') from None
    if not callable(function):
        raise InputError(f'"{reference}" is a {type(function).__name__}. Name a function.')
    return function


def _import_file(file: Path) -> ModuleType:
    package = package_of(file)
    if str(root := (package or file).parent) not in sys.path:
        sys.path.append(str(root))
    if package:
        return import_module(".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"))
    # Named by its content, and compiled here: Python's bytecode cache goes by size and time stamp,
    # and would miss an edit that keeps both.
    code = file.read_bytes()
    name = f"{file.stem}_{hashlib.sha256(bytes(file) + code).hexdigest()[:12]}"
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(file)
        try:
            exec(compile(code, file, "exec"), module.__dict__)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
