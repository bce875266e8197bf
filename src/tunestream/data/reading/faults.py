"""The faults of a whole file, each in the same words whatever the format."""

from tunestream.errors import InputError
from tunestream.urls import redact


def empty(name: str) -> InputError:
    return InputError(f"{name} is empty: it holds no rows. Check the export or download that made it.")


def cut_short(name: str, evidence: str) -> InputError:
    return InputError(f"{name} is cut short: {evidence}. Export or download it again.")


def damaged(name: str, evidence: object) -> InputError:
    words = redact(str(evidence)).strip().rstrip(".")
    return InputError(f"{name} is damaged: {words}. Export or download it again.")


def changed(name: str) -> InputError:
    return InputError(f"{name} changed while it was being read. Run again once it is written.")
