"""What to do when a request fails: try again after a pause, or say at once what the server answered.

`datasets` retries only reads of a file that is already open, and reports a 429 or 503 on the first
request as a missing file.
"""

import logging
import re
from collections.abc import Callable
from http.client import responses
from time import sleep
from typing import Any, TypeVar

from tunestream.errors import InputError, TunestreamError
from tunestream.urls import redact

log = logging.getLogger("tunestream")
T = TypeVar("T")

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
"""Seconds before each retry."""
_LONGEST_RETRY_AFTER = 300
"""The Hub counts requests over five minutes."""
# By name, since each file system brings the errors of its own client library.
_PASSING = re.compile(
    "Timeout|Connect|Payload|Incomplete|Protocol|ResponseStreaming|ReadError|ClientOSError|ContentLength"
)
_LASTING = re.compile("Certificate|SSL|Offline")


def retried(name: str, request: Callable[[], T]) -> T:
    """Its errors are chained to none of the libraries', which hold the URL with its credentials."""
    for pause in (*PAUSES, None):
        try:
            return request()
        except TunestreamError:
            raise
        except Exception as error:
            causes = _causes(error)
        status = _status(causes)
        what = f"{status} {responses.get(status, '')}".strip() if status else _words(causes)
        if status and status < 500 and status not in (408, 425, 429):
            raise InputError(f"{name}: the server answered {what}. Check the address and your credentials.")
        if not status and not _may_pass(causes):
            raise InputError(f"Cannot read {name}: {what}")
        if pause is not None:
            if (pause := max(pause, *map(_retry_after, causes))) > PAUSES[0]:
                log.warning("%s: %s. Trying again in %g s.", name, what, pause)
            sleep(pause)
    raise TunestreamError(
        f"{name}: still failing after {len(PAUSES) + 1} tries ({what}). "
        "Check the address and the connection, then run the same command again."
    )


def _causes(error: BaseException | None, most: int = 8) -> list[Any]:
    return [error, *_causes(error.__cause__, most - 1)] if error is not None and most else []


def _status(causes: list[Any]) -> int | None:
    for cause in causes:
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:  # aiohttp, or httpx and requests
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return status
    return 404 if isinstance(causes[0], FileNotFoundError) and not _may_pass(causes) else None


def _may_pass(causes: list[Any]) -> bool:
    kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
    is_lasting = _LASTING.search(kinds) or "OfflineMode" in str(causes[0])
    return bool(_PASSING.search(kinds)) and not is_lasting


def _retry_after(error: Any) -> float:
    headers = getattr(error, "headers", None) or getattr(getattr(error, "response", None), "headers", {})
    used_up = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", str(headers.get("RateLimit", "")))
    seconds = str(headers.get("Retry-After", used_up[1] if used_up else ""))
    return min(int(seconds), _LONGEST_RETRY_AFTER) if seconds.isdigit() else 0


def _words(causes: list[Any]) -> str:
    """fsspec wraps whatever went wrong in a FileNotFoundError."""
    error = causes[1] if type(causes[0]) is FileNotFoundError and causes[1:] else causes[0]
    return redact(f"{type(error).__name__}: {error}").rstrip(": ")
