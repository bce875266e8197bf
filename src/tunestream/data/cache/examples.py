"""A shard's examples as an Arrow table: a row for each, and a last one with the notes on the shard's rows."""

import orjson
import pyarrow as pa

from tunestream.data.encoded import Encoded

_OURS = "shard."
"""Before the names of all columns but the encoder's own."""


def to_table(encoded: Encoded) -> pa.Table:
    ours = {name: pa.array(getattr(encoded, name)) for name in ("costs", "groups", "rows")}
    if encoded.labels is not None:
        ours["labels"] = pa.array(encoded.labels, pa.string())
    columns = {**encoded.columns, **{_OURS + name: each for name, each in ours.items()}}
    columns = {name: pa.concat_arrays([each, pa.nulls(1, each.type)]) for name, each in columns.items()}
    notes = orjson.dumps([_printable(encoded.skipped), _printable(encoded.remarks)])
    columns[_OURS + "places"] = pa.array([None] * len(encoded) + [encoded.places], pa.list_(pa.int64()))
    columns[_OURS + "notes"] = pa.array([None] * len(encoded) + [notes], pa.binary())
    return pa.table(columns)


def from_table(table: pa.Table, kind: type[Encoded]) -> Encoded:
    # Copies, so that no example keeps a file mapped.
    columns = {name: pa.concat_arrays(table[name].chunks) for name in table.column_names}
    ours = {name.removeprefix(_OURS): columns.pop(name) for name in [*columns] if name.startswith(_OURS)}
    skipped, remarks = orjson.loads(ours["notes"][-1].as_py())
    return kind(
        columns={name: each[:-1] for name, each in columns.items()},
        **{name: ours[name][:-1].to_numpy() for name in ("costs", "groups", "rows")},
        places=ours["places"].values.to_numpy(),
        labels=ours["labels"][:-1].to_pylist() if "labels" in ours else None,
        skipped=[(row, reason) for row, reason in skipped],
        remarks=[(row, kind) for row, kind in remarks],
    )


def _printable(notes: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """A reason may quote the very bytes that made its row bad."""
    return [(int(row), text.encode(errors="backslashreplace").decode()) for row, text in notes]
