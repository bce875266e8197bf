"""What each format costs before its first shard of rows, with an empty cache and with a warm one.

usage: reading.py TABLE.csv FOLDER [MB] [SUFFIX ...]

The table's rows are repeated in place to make the files. They are kept in FOLDER for the next run.
"""

import csv
import gzip
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tunestream.config.source import Source
from tunestream.data.shards import Reader

GROUP_ROWS = 1 << 20


def stored(row: dict[str, str], suffix: str) -> bytes:
    if suffix == "csv":
        csv.writer(text := io.StringIO()).writerow(row.values())
        return text.getvalue().encode()
    if suffix == "txt":
        return (" ".join(row.values()) + "\n\n").encode()
    return (json.dumps(row) + "," * (suffix == "json") + "\n").encode()


def write(path: Path, rows: list[dict[str, str]], megabytes: int) -> None:
    suffix = path.suffix[1:]
    lines = [stored(row, suffix) for row in rows]
    repeats = megabytes * 10**6 // sum(map(len, lines))
    if suffix != "parquet":
        start = {"csv": stored({name: name for name in rows[0]}, suffix), "json": b"["}.get(suffix, b"")
        with gzip.open(path, "wb", 1) if suffix == "gz" else path.open("wb") as file:
            file.write(start)
            file.writelines(line * repeats for line in lines)
            file.write(json.dumps(rows[0]).encode() + b"]" if suffix == "json" else b"")
        return
    # Neither a dictionary nor compression, which would fold the repeats away.
    table, step = pa.Table.from_pylist(rows), max(GROUP_ROWS // repeats, 1)
    with pq.ParquetWriter(path, table.schema, use_dictionary=False, compression="none") as writer:
        for start in range(0, len(rows), step):
            writer.write_table(table.take(np.arange(start, min(start + step, len(rows))).repeat(repeats)))


def first_shard(path: Path) -> tuple[float, Reader]:
    start = time.perf_counter()
    reader = Reader(Source(path=str(path)))
    reader.rows(reader.windows.shard(0, 0).records())
    return time.perf_counter() - start, reader


def main(table: str, folder: str, megabytes: str = "250", *suffixes: str) -> None:
    with open(table, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    with tempfile.TemporaryDirectory() as cache:  # Imports and first calls.
        os.environ["TUNESTREAM_CACHE"] = cache
        first_shard(Path(table))
    for suffix in suffixes or ("jsonl", "jsonl.gz", "csv", "json", "txt", "parquet"):
        if not (path := Path(folder, f"{megabytes}MB.{suffix}")).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, rows, int(megabytes))
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TUNESTREAM_CACHE"] = cache
            (cold, reader), (warm, _) = first_shard(path), first_shard(path)
            kept = sum(file.stat().st_size for file in Path(cache).glob("*/*")) / 1e6
        print(
            f"{path.name}: {reader.mode}, cold {cold:.2f} s, warm {warm:.2f} s, {kept:.0f} MB cached",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
