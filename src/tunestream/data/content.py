"""Whether a study's data is still what it began with."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypedDict

from tunestream.data.shards import Reader
from tunestream.refusal import ChangedStudyError


class Content(TypedDict):
    digest: str | None
    stamp: list[list[Any]]
    """Its files' sizes and times. While they stand, nothing needs to be hashed again."""


def start_hashing(reader: Reader) -> Callable[[], Content]:
    """In the background, since a large file takes as long as loading the model."""
    digest: Future[str | None] = Future()
    stamp = reader.stamp

    def work() -> None:
        try:
            digest.set_result(reader.digest())
        except Exception as error:
            digest.set_exception(error)

    threading.Thread(target=work, name="tunestream-hash", daemon=True).start()
    return lambda: Content(digest=digest.result(), stamp=stamp)


def checked(name: str, reader: Reader, stored: Content, folder: Path | None) -> Content:
    """`stored` with the stamp of now, if the content is the same."""
    origin = reader.origin
    is_local = bool(origin.files) and not origin.remote
    stamp = origin.stamp() if is_local else reader.stamp
    if stamp == stored["stamp"] == reader.stamp and origin.files:
        return stored
    # What the reader holds, and what a local file holds by now.
    if any(
        digest() != stored["digest"]
        for digest in (reader.digest, origin.digest)[: 1 + (stamp != reader.stamp)]
    ):
        raise ChangedStudyError(folder, [f"The data of {name} has changed since the study began."])
    reader.accept(stamp)
    return Content(digest=stored["digest"], stamp=stamp)
