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
    outputs: dict[str, str]
    """Hashes of what its filter and transform returned."""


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
    return lambda: Content(digest=digest.result(), stamp=stamp, outputs=dict(reader.outputs))


def checked(name: str, reader: Reader, stored: Content, folder: Path | None) -> Content:
    """`stored` with the stamp of now, if the content is the same."""
    origin, digest = reader.origin, stored["digest"]
    stamp = reader.stamp if origin.remote else origin.stamp()
    if not (origin.files and stamp == stored["stamp"] == reader.stamp) or reader.entry.is_temporary:
        # What the reader holds, and what a local file holds by now.
        if reader.digest() != digest or (stamp != reader.stamp and origin.digest() != digest):
            raise ChangedStudyError(folder, [f"The data of {name} has changed since the study began."])
        reader.accept(stamp)
    if not reader.gives(stored["outputs"]):
        change = f"The filter or transform of {name} returns other rows than when the study began."
        raise ChangedStudyError(folder, [change])
    return Content(digest=digest, stamp=stamp, outputs=stored["outputs"] or dict(reader.outputs))
