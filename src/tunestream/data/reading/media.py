"""Images or recordings in a folder or zip archive: a row for each file, labelled by its folder's name."""

from collections.abc import Mapping
from functools import cache
from posixpath import basename, dirname
from typing import Any

import numpy as np
import pyarrow as pa

from tunestream.data.reading.files import File, zip_members
from tunestream.data.reading.fingerprints import digest_of, of_content, of_files
from tunestream.data.reading.folders import MEDIA_SUFFIXES, media_to_read
from tunestream.data.reading.origin import Origin
from tunestream.data.reading.records import Part, Tables
from tunestream.data.reading.tables import as_records

_BATCH_FILES = 16


class MediaFiles:
    def __init__(self, files: Mapping[str, File]) -> None:
        self.files, self.labels = list(files.values()), [basename(dirname(path)) for path in files]
        self.classes = sorted(set(filter(None, self.labels)))
        self.column = "image" if next(iter(files)).lower().endswith(MEDIA_SUFFIXES["image"]) else "audio"

    def __len__(self) -> int:
        return len(self.files)

    def records(self, indices: Any) -> pa.Table:
        files = [self.files[index] for index in indices]
        columns: dict[str, list[Any]] = {
            self.column: [{"bytes": b"".join(file.chunks()), "path": file.name} for file in files]
        }
        if self.classes:
            columns["label"] = [self.labels[index] for index in indices]
        return as_records(pa.table(columns), None, indices + 1)

    def tables(self) -> Tables:
        for start in range(0, len(self), _BATCH_FILES):
            yield self.records(np.arange(start, min(start + _BATCH_FILES, len(self))))


def open_media(found: Mapping[str, File], name: str, split: str | None) -> Origin | None:
    """None unless these files, or the members of this one archive, are images or recordings."""
    if (
        len(found) == 1
        and (only := next(iter(found.values()))).seekable
        and only.name.lower().endswith(".zip")
    ):
        found = zip_members(only) if only.read(0, 2) == b"PK" else found
    if not (paths := media_to_read(found, name, split)):
        return None
    media = MediaFiles({path: found[path] for path in paths})
    files, listing = media.files, repr([media.labels, [(file.size, file.version) for file in media.files]])
    size = sum(file.size or 0 for file in files)
    part = Part(
        f"{len(files):,} {media.column} files", size, media.tables, lambda place: files[place - 1].name
    )
    quick = cache(lambda: digest_of(listing, of_files(files[:: len(files) // _BATCH_FILES + 1])))
    return Origin.of(
        part, dataset=media, fingerprint=quick, digest=lambda: digest_of(listing, of_content(files))
    )
