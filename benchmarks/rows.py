"""`stream()` with no tokenizer, beside `datasets` with a `DataLoader`. All times are CPU time.

    python benchmarks/rows.py DATA [speed|laziness ...]

DATA is a folder that holds students/train.csv and oracle-mnist/train.zip. `laziness` writes one file at a
time of up to --gigabytes, in the system's temporary folder, and deletes it.
"""

import argparse
import gc
import json
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

os.environ |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_OFFLINE": "1"}

import datasets
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

from tunestream import stream

BATCH = 64


def resized(row):
    return {"image": row["image"].convert("RGB").resize((32, 32)), "label": row["label"]}


def theirs(builder, path, transform, cache):
    # `imagefolder` fails on this archive, so it gets the files unpacked.
    files = {"data_dir": str(path.with_suffix(""))} if builder == "imagefolder" else {"data_files": str(path)}
    rows = datasets.load_dataset(builder, **files, split="train", cache_dir=cache)
    rows = rows.map(transform) if transform else rows
    return DataLoader(rows.with_format("torch"), batch_size=BATCH, shuffle=True)


def ours(builder, path, transform, cache):
    os.environ["TUNESTREAM_CACHE"] = cache
    return stream({"path": path, "transform": transform}, batch_size=BATCH, epochs=1)


def rows_a_second(loader, *job):
    """Over one epoch, from the path to the last batch."""
    gc.collect()
    started = time.process_time()
    rows = sum(len(next(iter(batch.values()))) for batch in loader(*job))
    return rows / (time.process_time() - started)


def speed(options, scratch):
    table, archive = options.data / "students/train.csv", scratch / "images.zip"
    shutil.copyfile(options.data / "oracle-mnist/train.zip", archive)
    shutil.unpack_archive(archive, folder := scratch / "images")
    columns = pyarrow.csv.read_csv(table)
    pq.write_table(
        pa.concat_tables([columns.select([0, 6, 12, 36])] * 5), narrow := scratch / "narrow.parquet"
    )
    jobs = {
        "CSV of 37 columns": ("csv", table, None),
        "Parquet of 4 columns": ("parquet", narrow, None),
        "folder of images": ("imagefolder", folder, None),
        "the same, resized": ("imagefolder", folder, resized),
        "zip of images": ("imagefolder", archive, None),
    }
    print(f"{'rows/s':<24}{'datasets':>9}{'cold':>9}{'times':>7}{'datasets':>10}{'warm':>9}{'times':>7}")
    for name, job in jobs.items():
        runs = []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory(dir=scratch) as cache:
                runs.append([rows_a_second(loader, *job, cache) for loader in (theirs, ours, theirs, ours)])
        a, b, c, d = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:<24}{a:>9,.0f}{b:>9,.0f}{b / a:>7.1f}{c:>10,.0f}{d:>9,.0f}{d / c:>7.1f}", flush=True)


def first_rows(path, small, repeats):
    """In a process of its own: the seconds to the first row, and the MB of its own after 20,000."""
    waits = []
    for seed, source in enumerate([small, *[path] * repeats]):  # The first pays for imports.
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TUNESTREAM_CACHE"] = cache
            started = time.process_time()
            next(rows := iter(stream(source, seed=seed)))
            waits.append(time.process_time() - started)
            if seed == 1:
                assert sum(1 for _ in islice(rows, 20_000)) == 20_000
                memory = psutil.Process().memory_info()
            rows.close()
    return statistics.median(waits[1:]), (memory.rss - memory.shared) / 2**20


def write_copies(table, path, size):
    if path.suffix == ".parquet":
        group = pa.concat_tables([pyarrow.csv.read_csv(table)] * 20)
        with pq.ParquetWriter(path, group.schema, compression="none", use_dictionary=False) as writer:
            while path.stat().st_size < size:
                writer.write_table(group)
        return
    header, _, body = table.read_bytes().partition(b"\n")
    if path.suffix == ".jsonl":
        rows = pyarrow.csv.read_csv(table).to_pylist()
        body = "".join(json.dumps(row) + "\n" for row in rows).encode()
    with path.open("wb") as file:
        file.writelines([header + b"\n"] * (path.suffix == ".csv") + [body] * round(size / len(body)))


def laziness(options, scratch):
    table = options.data / "students/train.csv"
    for suffix in options.formats:
        figures = []
        for size in (1e8, options.gigabytes * 1e9):
            write_copies(table, path := scratch / f"rows.{suffix}", size)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                figures.append(pool.submit(first_rows, path, table, options.repeats).result())
            path.unlink()
            print(f"{suffix}, {size / 1e9:g} GB: {figures[-1][0]:.2f} s, {figures[-1][1]:.0f} MB", flush=True)
        print("  growth of the time {:.2f}, and of the memory {:.2f}".format(*np.divide(*figures[::-1])))


def main():
    sections = {"speed": speed, "laziness": laziness}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", metavar="section")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "parquet", "csv"])
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section {', '.join(unknown)}")
    datasets.disable_progress_bars()
    for name in options.sections or sections:
        with tempfile.TemporaryDirectory() as scratch:
            sections[name](options, Path(scratch))


if __name__ == "__main__":
    main()
