"""What to do when a request fails: try again after a pause, or say at once what the server answered.

`datasets` retries only reads of a file that is already open, and reports a 429 or 503 on the first
request as a missing file.
"""

import logging
import re
from collections.abc import Callable, Iterator
from http.client import responses
from time import sleep
from typing import Any, TypeVar

from tunestream.errors import InputError, TunestreamError
from tunestream.urls import redact

log = logging.getLogger("tunestream")
T = TypeVar("T")

PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0)
"""Seconds before each retry."""
_LONGEST_RETRY_AFTER = 120
_ADVICE = {
    401: "Give credentials that it accepts.",
    403: "Check that your credentials allow reading it.",
    404: "Check the address.",
}
# By name, since each file system brings the errors of its own client library.
_PASSING = re.compile(
    "Timeout|Connect|Payload|Incomplete|Protocol|ResponseStreaming|ReadError|ClientOSError|ContentLength"
)
_LASTING = re.compile("Certificate|SSL|Offline")


def retried(name: str, request: Callable[[], T]) -> T:
    retries = Retries(name)
    while True:
        try:
            return request()
        except Exception as error:
            retries.after(error)


class Retries:
    def __init__(self, name: str) -> None:
        self.name, self.failures = name, 0

    def after(self, error: Exception) -> None:
        """Return after a pause if another try may help, and otherwise raise."""
        if isinstance(error, TunestreamError):
            raise error
        # Always `from None`: the libraries' errors hold the URL with its credentials.
        status = _status(error)
        what = f"{status} {responses.get(status, '')}".strip() if status else _words(error)
        if status and status < 500 and status not in (408, 425, 429):
            advice = _ADVICE.get(status, "Check the address.")
            raise InputError(f"{self.name}: the server answered {what}. {advice}") from None
        if not status and not _may_pass(error):
            raise InputError(f"Cannot read {self.name}: {what}") from None
        if self.failures == len(PAUSES):
            raise TunestreamError(
                f"{self.name}: still failing after {self.failures + 1} tries ({what}). "
                "Check the address and the connection, then run the same command again."
            ) from None
        pause = max(PAUSES[self.failures], _retry_after(error))
        self.failures += 1
        if self.failures > 1 or pause > 1:
            log.warning("%s: %s. Trying again in %g s.", self.name, what, pause)
        sleep(pause)


def _causes(error: BaseException | None) -> Iterator[Any]:
    for _ in range(8):
        if error is not None:
            yield error
            error = error.__cause__


def _status(error: Exception) -> int | None:
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:  # aiohttp, or httpx and requests
            status = getattr(cause, "status", None) or getattr(response, "status_code", None)
        if isinstance(status, int) and status >= 400:
            return status
    if any(_may_pass(cause) for cause in _causes(error)):
        return None
    return (
        404 if isinstance(error, FileNotFoundError) else 403 if isinstance(error, PermissionError) else None
    )


def _may_pass(error: Exception) -> bool:
    kinds = " ".join(kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__)
    return bool(_PASSING.search(kinds)) and not _LASTING.search(kinds) and "OfflineMode" not in str(error)


def _retry_after(error: Exception) -> float:
    for cause in _causes(error):
        headers = getattr(cause, "headers", None) or getattr(getattr(cause, "response", None), "headers", {})
        if (seconds := str(headers.get("Retry-After", ""))).isdigit():
            return min(int(seconds), _LONGEST_RETRY_AFTER)
    return 0


def _words(error: Exception) -> str:
    causes = list(_causes(error))
    telling = causes[1] if type(error) is FileNotFoundError and len(causes) > 1 else error
    return redact(f"{type(telling).__name__}: {telling}").rstrip(": ")
