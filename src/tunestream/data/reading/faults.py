"""The faults of a whole file, each in the same words whatever the format."""

from collections.abc import Iterator
from contextlib import contextmanager

from tunestream.errors import InputError, TunestreamError
from tunestream.urls import redact


def empty(name: str) -> InputError:
    return InputError(f"{name} is empty: it holds no rows. Check the export or download that made it.")


def damaged(name: str, evidence: object) -> InputError:
    words = redact(str(evidence)).strip().rstrip(".")
    return InputError(f"{name} is cut short or damaged: {words}. Export or download it again.")


def changed(name: str) -> InputError:
    return InputError(f"{name} changed while it was being read. Run again once it is written.")


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Gives a decoder's error the file's name. Damaged bytes surface as errors of every kind."""
    try:
        yield
    except (TunestreamError, MemoryError, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # A panic in Rust code is no Exception.
        if "password" in str(error).lower():
            raise InputError(f"{name} is protected by a password. Save a copy without one.") from None
        raise damaged(name, error) from None
