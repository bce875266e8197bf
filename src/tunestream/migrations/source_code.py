"""A hash of the source text of a user's function, and of all the user's functions that it reaches.

Studies of format 1 store it, so which functions count must never change.
"""

import dis
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import CodeType, EllipsisType, FunctionType, MappingProxyType, MethodType, ModuleType, NoneType
from typing import Any

import xxhash

_SCALARS = (NoneType, bool, int, float, complex, EllipsisType, bytes, bytearray)
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "_abc_impl", "__firstlineno__"}
_BOOKKEEPING |= {"__slotnames__", "__dataclass_fields__", "__dataclass_params__", "__annotations__"}


def of_source_code(value: Any) -> str:
    walk = _Walk()
    with suppress(Exception):  # Users' objects may raise anything when asked for their state.
        walk.add(value)
        walk.add_attributes()
    texts = set()
    for function in walk.functions:
        with suppress(OSError, TypeError, SyntaxError):
            texts.add(inspect.getsource(function.__code__).strip())
    return xxhash.xxh3_128_hexdigest(repr(sorted(texts)).encode(errors="replace"))


class _Walk:
    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}  # Holds each object, so that no id is reused.
        self.names: set[str] = set()
        self.functions: list[FunctionType] = []
        self.modules: dict[str, ModuleType] = {}

    def add(self, value: Any) -> None:
        if type(value) is str:
            self.names.add(value)
        elif type(value) not in _SCALARS and id(value) not in self.seen:
            self.seen[id(value)] = value
            for item in self.contents(value):
                self.add(item)

    def contents(self, value: Any) -> Any:
        match value:
            case set() | frozenset():
                return value
            case list() | tuple() if type(value) in (list, tuple):
                return value
            case dict() | MappingProxyType() if type(value) in (dict, MappingProxyType):
                return list(value.items())
            case CodeType():
                self.names.update(value.co_names)
                return value.co_consts, value.co_varnames
            case FunctionType():
                return self.function(value)
            case MethodType():
                return value.__func__, value.__self__
            case ModuleType():
                if not _is_installed(value):
                    self.modules[value.__name__] = value
                return (value.__name__,)
            case type():
                if _is_installed(module := sys.modules.get(value.__module__)):
                    return value.__qualname__, module
                return value.__bases__, [item for item in vars(value).items() if item[0] not in _BOOKKEEPING]
            case staticmethod() | classmethod():
                return (value.__func__,)
            case property():
                return (value.fget,)
            case cached_property():
                return (value.func,)
            case os.PathLike():
                return (os.fspath(value),)
            case _:
                return self.instance(value)

    def function(self, function: FunctionType) -> Iterator[Any]:
        code = function.__code__
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module is not None and _is_installed(module):
            # A library's globals hold its caches. A decorator's closure holds the user's function.
            yield from (function.__qualname__, module, cells)
            return
        self.functions.append(function)
        yield from (code, function.__defaults__, function.__kwdefaults__, cells, vars(function))
        for instruction in (step for inner in _codes_in(code) for step in dis.get_instructions(inner)):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__:
                yield name, function.__globals__[name]
            elif instruction.opname == "IMPORT_NAME":
                yield from _imported(name, function.__globals__.get("__package__"), code.co_names)

    def instance(self, value: Any) -> Any:
        if value is os.environ or value is sys.stdout or value is sys.stderr:
            return ()
        if type(value).__name__.endswith(("_descriptor", "_tuplegetter")):
            return (getattr(value, "__qualname__", ""),)
        if hasattr(type(value), "cache_info"):
            return (value.__wrapped__,)
        reduced = (value.pattern,) if isinstance(value, re.Pattern) else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced, sys.modules.get(getattr(value, "__module__", None) or "")
        return type(value), *(list(item) if isinstance(item, Iterator) else item for item in reduced)

    def add_attributes(self) -> None:
        """Those of the user's modules that the code names."""
        done: set[tuple[str, str]] = set()
        while wanted := sorted(
            (module, name)
            for module in self.modules
            for name in self.names & vars(self.modules[module]).keys()
            if not name.startswith("__") and (module, name) not in done
        ):
            done.update(wanted)
            self.add([vars(self.modules[module])[name] for module, name in wanted])


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _imported(name: str, package: str | None, names: tuple[str, ...]) -> Iterator[ModuleType]:
    """The modules that an import inside a function may mean."""
    for spelling in (name, f"{package}.{name}".rstrip(".")) if package else (name,):
        with suppress(ImportError, ValueError):
            yield (module := import_module(spelling))
            if hasattr(module, "__path__") and not _is_installed(module):
                inner = [
                    each for each in names if any(Path(at, f"{each}.py").is_file() for at in module.__path__)
                ]
                yield from (import_module(f"{spelling}.{each}") for each in inner)


@cache
def _library_folders() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    if file is None:
        return module.__name__.partition(".")[0] in sys.stdlib_module_names
    return file.startswith(_library_folders()) or "site-packages" in file
