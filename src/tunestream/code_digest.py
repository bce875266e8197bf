"""A hash of a function's code, and of the user's code and settings that it reaches."""

import hashlib
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

_MOST_ITEMS = 200
"""Of a list or dict. A longer one is data."""


def code_digest(function: Any, hash_data: Callable[[Any], str] | None = None) -> str:
    """Data, such as arrays and long lists, is left out unless `hash_data` is given."""
    digest, seen, waiting = hashlib.sha256(), dict[int, Any](), [function]
    while waiting:
        value = waiting.pop()
        if isinstance(value, int | float | str | bytes | PurePath | None):
            digest.update(ascii(value).encode())
        elif id(value) not in seen:
            seen[id(value)] = value  # Held, so that no id is reused.
            waiting += (parts := list(_parts(value)))
            if hash_data and (len(parts) in (0, _MOST_ITEMS) or isinstance(value, set | frozenset)):
                with suppress(Exception):  # What can't be pickled, such as a lock, is no data.
                    digest.update(hash_data(value).encode())
    return digest.hexdigest()[:16]


def _parts(value: Any) -> Iterable[Any]:
    match value:
        case CodeType():
            return value.co_code, value.co_names, *value.co_consts
        case FunctionType():
            return _reached_by(value)
        case MethodType():
            return value.__func__, value.__self__
        case partial():
            return value.func, value.args, value.keywords
        case staticmethod() | classmethod():
            return (value.__func__,)
        case property():
            return (value.fget,)
        case type() if _is_users(sys.modules.get(value.__module__)):
            return *value.__bases__, *(
                item for name, item in vars(value).items() if name != "__firstlineno__"
            )
        case type():
            return (value.__qualname__,)
        case dict():
            return islice(value.items(), _MOST_ITEMS)
        case list() | tuple():
            return value[:_MOST_ITEMS]
        case set() | frozenset():
            return sorted(item for item in value if isinstance(item, str))
    if isinstance(value, Namespace | SimpleNamespace) or _is_users(sys.modules.get(type(value).__module__)):
        return type(value), getattr(value, "__dict__", None)
    return (value.__wrapped__,) if hasattr(type(value), "cache_info") else ()


def _reached_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():  # A library's decorator holds the user's function here.
        with suppress(ValueError):
            yield cell.cell_contents
    if is_installed(function.__code__.co_filename):
        yield function.__qualname__
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    names = list(_names(function.__code__))
    scopes = [function.__globals__]
    for scope in scopes:  # Grows by the user's modules that the code names, as in `models.build`.
        for value in (scope[name] for name in names if name in scope):
            if not isinstance(value, ModuleType):
                yield value
            elif _is_users(value) and not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_users(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return not is_installed(file) if file else module is sys.modules["__main__"]


def is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
