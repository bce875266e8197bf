"""A block's examples as an Arrow stream, which `datasets.Dataset.from_file` opens too."""

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from tunestream.data.encoded import Encoded

_CHECKSUM_BYTES = 16


def to_arrow(encoded: Encoded, key: str) -> bytes:
    """Arrow has no checksum, so one follows the stream's end mark, where other readers don't look."""
    offsets = pa.array(encoded.offsets, pa.int32())
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, pa.array(encoded.ids, pa.int32())),
        "trained": pa.ListArray.from_arrays(offsets, pa.array(encoded.trained.view(np.uint8))),
        "row": pa.array(encoded.rows, pa.int32()),
        "group": pa.array(encoded.groups, pa.uint64()),
    }
    if encoded.chosen_lengths is not None:
        columns["chosen_length"] = pa.array(encoded.chosen_lengths, pa.int32())
    if encoded.labels is not None:
        columns["label"] = pa.array(encoded.labels, pa.string())
    notes = orjson.dumps([encoded.row_count, _printable(encoded.skipped), _printable(encoded.remarks)])
    batch = pa.record_batch(list(columns.values()), names=list(columns), metadata={"notes": notes})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    body: bytes = sink.getvalue().to_pybytes()
    return body + _checksum(body, key)


def from_arrow(stored: memoryview, key: str) -> Encoded | None:
    """None where `stored` is damaged, cut short or another block's."""
    # A copy, so that no example points into a file that may later be truncated.
    body = bytes(stored[:-_CHECKSUM_BYTES])
    if _checksum(body, key) != stored[-_CHECKSUM_BYTES:]:
        return None
    batch = pa.ipc.RecordBatchStreamReader(pa.py_buffer(body)).read_next_batch()
    schema = batch.schema
    columns = dict(zip(schema.names, batch.columns, strict=True))
    row_count, skipped, remarks = orjson.loads(schema.metadata[b"notes"])
    return Encoded(
        ids=columns["input_ids"].values.to_numpy(),
        trained=columns["trained"].values.to_numpy().view(np.bool_),
        offsets=columns["input_ids"].offsets.to_numpy().astype(np.int64),
        rows=columns["row"].to_numpy(),
        groups=columns["group"].to_numpy(),
        row_count=row_count,
        chosen_lengths=columns["chosen_length"].to_numpy() if "chosen_length" in columns else None,
        labels=columns["label"].to_pylist() if "label" in columns else None,
        skipped=[(row, reason) for row, reason in skipped],
        remarks=[(row, kind) for row, kind in remarks],
    )


def _checksum(body: bytes, key: str) -> bytes:
    return xxhash.xxh3_128_digest(body, seed=xxhash.xxh3_64_intdigest(key.encode()))


def _printable(notes: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """A reason may quote the very bytes that made its row bad."""
    return [(int(row), text.encode(errors="backslashreplace").decode()) for row, text in notes]
