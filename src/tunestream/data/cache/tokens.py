"""A shard's examples as an Arrow table: a row for each, and a last one with the notes on the shard's rows."""

import numpy as np
import orjson
import pyarrow as pa

from tunestream.data.encoded import Encoded


def to_table(encoded: Encoded) -> pa.Table:
    offsets = pa.array(np.append(encoded.offsets, encoded.offsets[-1]), pa.int32())
    notes = orjson.dumps([_printable(encoded.skipped), _printable(encoded.remarks)])
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, pa.array(encoded.ids, pa.int32())),
        "trained": pa.ListArray.from_arrays(offsets, pa.array(encoded.trained.view(np.uint8))),
        "row": pa.array(np.append(encoded.rows, np.int32(0))),
        "group": pa.array(np.append(encoded.groups, np.uint64(0))),
        "places": pa.array([None] * len(encoded) + [encoded.places], pa.list_(pa.int64())),
        "notes": pa.array([None] * len(encoded) + [notes], pa.binary()),
    }
    if encoded.chosen_lengths is not None:
        columns["chosen_length"] = pa.array(np.append(encoded.chosen_lengths, np.int32(0)))
    if encoded.labels is not None:
        columns["label"] = pa.array([*encoded.labels, None], pa.string())
    return pa.table(columns)


def from_table(table: pa.Table) -> Encoded:
    # Copies, so that no example keeps a file mapped.
    columns = {name: pa.concat_arrays(table[name].chunks) for name in table.column_names}
    skipped, remarks = orjson.loads(columns["notes"][-1].as_py())
    return Encoded(
        ids=columns["input_ids"].values.to_numpy(),
        trained=columns["trained"].values.to_numpy().view(np.bool_),
        offsets=columns["input_ids"].offsets.to_numpy()[:-1].astype(np.int64),
        rows=columns["row"].to_numpy()[:-1],
        groups=columns["group"].to_numpy()[:-1],
        places=columns["places"].values.to_numpy(),
        chosen_lengths=columns["chosen_length"].to_numpy()[:-1] if "chosen_length" in columns else None,
        labels=columns["label"].to_pylist()[:-1] if "label" in columns else None,
        skipped=[(row, reason) for row, reason in skipped],
        remarks=[(row, kind) for row, kind in remarks],
    )


def _printable(notes: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """A reason may quote the very bytes that made its row bad."""
    return [(int(row), text.encode(errors="backslashreplace").decode()) for row, text in notes]
