"""A source's hashes as format 1 stores them."""

from tunestream.data.reading.fingerprints import digest_of, of_files, of_rows
from tunestream.data.shards import Reader
from tunestream.migrations.source_code import of_source_code


def format_1_fingerprint(reader: Reader) -> str | None:
    found, steps = reader.origin.fingerprint(), reader.steps
    return found and digest_of(found, of_source_code((steps.filter, steps.transform)) if steps.any else "")


def format_1_digest(reader: Reader) -> str | None:
    """It only sampled a large remote source, or a `Dataset` of over a million rows."""
    origin = reader.origin
    if origin.remote:
        return of_files(origin.files)
    return (
        of_rows(origin.dataset, 4096) if origin.dataset is not None and reader.digest() else reader.digest()
    )
