"""A hash of what a user's function does: its code, and all the code and values that it reaches.

`datasets` hashes an imported function by its name, and so misses an edit. This goes by the objects in
memory, which are what will run.
"""

import dis
import inspect
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import xxhash

_LARGEST_FILE = 64 << 20
_READS = {"open", "read_text", "read_bytes", "read_csv", "read_json", "load", "loadtxt"}
_WRITES = {"write", "write_text", "write_bytes", "writelines", "print", "dump", "touch"}
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "_abc_impl", "__firstlineno__"}
_BOOKKEEPING |= {"__slotnames__", "__dataclass_fields__", "__dataclass_params__", "__annotations__"}


def identify(value: Any) -> str | None:
    """None if it reaches something whose state can't be seen, such as a connection."""
    walk = _Walk()
    try:
        walk.add(value)
        walk.add_surroundings()
    except Exception:  # Users' objects may raise anything when asked for their state.
        return None
    return walk.state.hexdigest()


def wording_of(value: Any) -> str:
    """A hash of the source text of the user's functions that it reaches, the same under any Python."""
    walk = _Walk()
    with suppress(Exception):
        walk.add(value)
        walk.add_surroundings()
    texts = set()
    for function in walk.functions:
        with suppress(OSError, TypeError, SyntaxError):
            texts.add(inspect.getsource(function.__code__).strip())
    return xxhash.xxh3_128_hexdigest(repr(sorted(texts)).encode(errors="replace"))


class _Walk:
    def __init__(self) -> None:
        self.state = xxhash.xxh3_128(sys.version.encode())
        self.seen: dict[int, tuple[int, Any]] = {}  # Holds each object, so that no id is reused.
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.functions: list[FunctionType] = []
        self.modules: dict[str, ModuleType] = {}

    def note(self, *words: object) -> None:
        self.state.update(ascii(words).encode())

    def add(self, value: Any) -> None:
        if value is None or type(value) in (bool, int, float, complex, str, type(...)):
            self.note(value)
            if isinstance(value, str) and len(value) < 512:
                self.strings.add(value)
        elif type(value) in (bytes, bytearray):
            self.note(xxhash.xxh3_128_hexdigest(value))
        elif type(value) is tuple:
            self.add_all("tuple", value)
        elif id(value) in self.seen:
            self.note("again", self.seen[id(value)][0])
        else:
            self.seen[id(value)] = len(self.seen), value
            self.add_all(type(value).__name__, self.contents(value))

    def add_all(self, kind: str, values: Any) -> None:
        self.note(kind)
        for value in values:
            self.add(value)
        self.note("end")

    def contents(self, value: Any) -> Any:
        match value:
            case set() | frozenset():  # Their order differs between processes.
                return sorted(value, key=lambda item: item if type(item) is str else identify(item) or "")
            case list() if type(value) is list:
                return value
            case dict() | MappingProxyType() if type(value) in (dict, MappingProxyType):
                return list(value.items())
            case CodeType():
                self.names.update(value.co_names)
                shape = value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_exceptiontable
                return value.co_code, value.co_consts, value.co_names, value.co_varnames, shape
            case FunctionType():
                return self.function(value)
            case MethodType():
                return value.__func__, value.__self__
            case ModuleType():
                if not _is_installed(value):
                    self.modules[value.__name__] = value
                return _release(value)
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
        reduced = (
            value.__reduce_ex__(4) if type(value).__name__ != "Pattern" else (value.pattern, value.flags)
        )
        if isinstance(reduced, str):
            return reduced, sys.modules.get(getattr(value, "__module__", None) or "")
        return type(value), *(list(item) if isinstance(item, Iterator) else item for item in reduced)

    def add_surroundings(self) -> None:
        """What the code reaches by name: attributes of the user's modules, variables and files."""
        done: set[tuple[str, str]] = set()
        while wanted := sorted(
            {
                (module, name)
                for module in self.modules
                for name in (self.names | self.strings) & vars(self.modules[module]).keys()
                if not name.startswith("__")
            }
            - done
        ):
            done.update(wanted)
            self.add_all("attributes", [(name, vars(self.modules[module])[name]) for module, name in wanted])
        if self.names & {"environ", "getenv"}:
            self.note(sorted((name, os.environ[name]) for name in self.strings & set(os.environ)))
        # A file that the code writes, such as a log, says nothing of what it returns.
        if self.names & _READS and not self.names & _WRITES:
            folders = {"", *(os.path.dirname(function.__code__.co_filename) for function in self.functions)}
            paths = {os.path.join(folder, name) for folder in folders for name in self.strings}
            self.note(
                sorted(_content(path) for path in paths if os.path.isfile(path) and not path.endswith(".py"))
            )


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


def _release(module: ModuleType) -> tuple[str, ...]:
    """A module by its version and its file, since attributes can be reached by computed names."""
    package = sys.modules.get(module.__name__.partition(".")[0])
    file = getattr(module, "__file__", None) or ""
    source = _content(file) if file.endswith(".py") and os.path.isfile(file) else ""
    return module.__name__, str(getattr(package, "__version__", "")), source


def _content(path: str) -> str:
    if os.path.getsize(path) > _LARGEST_FILE:
        raise ValueError(f"{path} is too large to hash")
    return xxhash.xxh3_128_hexdigest(Path(path).read_bytes())
