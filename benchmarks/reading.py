"""What it costs to open a large file and to draw blocks from all over it, beside a small one.

usage: reading.py TABLE.csv FOLDER [LARGE_MB] [SUFFIX ...]

The table's rows are repeated in place to make the files. They are kept in FOLDER for the next run.
"""

import csv
import io
import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tunestream.config.source import Source
from tunestream.data.reading import open_reader

SMALL_MB, DRAWN_BLOCKS, GROUP_ROWS = 100, 160, 1 << 20


def stored(row: dict[str, str], suffix: str) -> bytes:
    if suffix == "csv":
        csv.writer(text := io.StringIO()).writerow(row.values())
        return text.getvalue().encode()
    return (json.dumps(row) + "\n" if suffix == "jsonl" else " ".join(row.values()) + "\n\n").encode()


def write(path: Path, rows: list[dict[str, str]], megabytes: int) -> None:
    suffix = path.suffix[1:]
    lines = [stored(row, suffix) for row in rows]
    repeats = megabytes * 10**6 // sum(map(len, lines))
    if suffix != "parquet":
        with path.open("wb") as file:
            file.write(stored({name: name for name in rows[0]}, suffix) if suffix == "csv" else b"")
            file.writelines(line * repeats for line in lines)
        return
    # Neither a dictionary nor compression, which would fold the repeats away.
    table, step = pa.Table.from_pylist(rows), max(GROUP_ROWS // repeats, 1)
    with pq.ParquetWriter(path, table.schema, use_dictionary=False, compression="none") as writer:
        for start in range(0, len(rows), step):
            writer.write_table(table.take(np.arange(start, min(start + step, len(rows))).repeat(repeats)))


def seconds(work: Callable[[], object]) -> float:
    """The best of three, so with the bytes in the page cache."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(path: Path) -> str:
    source = Source(path=str(path))
    reader = open_reader(source)
    drawn = random.Random(0).sample(range(reader.block_count or 0), DRAWN_BLOCKS)

    def draw() -> None:
        fresh = open_reader(source)
        for index in drawn:
            fresh.block(index).rows()

    checked = sum(reader.block(index).size for index in drawn)
    rate = checked / seconds(lambda: [reader.block(index).digest for index in drawn])
    opening, drawing = seconds(lambda: open_reader(source)), seconds(draw)
    return f"open {opening * 1e3:.0f} ms, open and draw {drawing * 1e3:.0f} ms, digests {rate / 1e6:.0f} MB/s"


def main(table: str, folder: str, large_mb: str = "10000", *suffixes: str) -> None:
    with open(table, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for suffix in suffixes or ("jsonl", "csv", "txt", "parquet"):
        for megabytes in (SMALL_MB, int(large_mb)):
            path = Path(folder, f"{megabytes}MB.{suffix}")
            if not path.exists():
                write(path, rows, megabytes)
            print(f"{path.name}: {measure(path)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
