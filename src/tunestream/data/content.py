"""Whether a study's data is still what it began with."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from tunestream.data.shards import Reader
from tunestream.refusal import ChangedStudyError


class Content(TypedDict):
    digest: str | None
    stamp: list[list[Any]]
    """Its files' sizes and times. While they stand, nothing needs to be hashed again."""
    remainder: NotRequired[str | None]
    outputs: NotRequired[dict[str, str]]
    """What its filter and transform returned. Studies of format 1 have neither of these."""


def start_hashing(reader: Reader) -> Callable[[], Content]:
    """In the background, since a large file takes as long as loading the model."""
    digests: Future[tuple[str | None, str | None]] = Future()
    stamp = reader.stamp

    def work() -> None:
        try:
            digests.set_result((reader.digest(), reader.remainder()))
        except Exception as error:
            digests.set_exception(error)

    def finish() -> Content:
        digest, remainder = digests.result()
        return Content(digest=digest, stamp=stamp, remainder=remainder, outputs=dict(reader.outputs))

    threading.Thread(target=work, name="tunestream-hash", daemon=True).start()
    return finish


def checked(name: str, reader: Reader, stored: Content, folder: Path | None) -> Content:
    """`stored` with the stamp of now, if the content is the same."""
    origin = reader.origin
    is_local = bool(origin.files) and not origin.remote
    stamp = origin.stamp() if is_local else reader.stamp
    if not (stamp == stored["stamp"] == reader.stamp and origin.files) or reader.entry.is_temporary:
        # What the reader holds, and what a local file holds by now.
        digests = (reader.digest, origin.digest)[: 1 + (stamp != reader.stamp)]
        if any(digest() != stored["digest"] for digest in digests) or (
            stored.get("remainder") and stored["remainder"] != reader.remainder()
        ):
            raise ChangedStudyError(folder, [f"The data of {name} has changed since the study began."])
        reader.accept(stamp)
    if not reader.gives(stored.get("outputs", {})):
        change = f"The filter or transform of {name} returns other rows than when the study began."
        raise ChangedStudyError(folder, [change])
    return {**stored, "stamp": stamp, "outputs": stored.get("outputs") or dict(reader.outputs)}
