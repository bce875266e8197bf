"""Files that hold no usable data end in an error that names them, and never in a traceback."""

import bz2
import gzip
import io
import json
import lzma
import random
import tracemalloc
import zipfile
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers import ROWS, bad_rows, jsonl, numbered, read, reader_of, rows_by_shard, save

from tunestream.data.reading.limits import NESTING, ROW_BYTES, ROW_TOO_LONG
from tunestream.data.rows import BadRow
from tunestream.errors import InputError

MANY = [{**row, "completion": f"{row['completion']} Yes,\nindeed."} for row in numbered(60)]


def written(write):
    write(stored := io.BytesIO())
    return stored.getvalue()


def zipped(stored):
    with zipfile.ZipFile(stored, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.jsonl", jsonl(MANY))


def arrow(new):
    def write(stored):
        with new(stored, (table := pa.Table.from_pylist(MANY)).schema) as writer:
            writer.write_table(table)

    return written(write)


FILES = {
    "rows.jsonl": jsonl(MANY),
    "rows.json": json.dumps(MANY, indent=1).encode(),
    "wrapped.json": json.dumps({"data": MANY}).encode(),
    "rows.csv": pd.DataFrame(MANY).to_csv(index=False).encode(),
    "rows.tsv": pd.DataFrame(MANY).to_csv(index=False, sep="\t").encode("utf-16"),
    "rows.xlsx": written(lambda stored: pd.DataFrame(MANY).to_excel(stored, index=False)),
    "rows.parquet": written(lambda stored: pq.write_table(pa.Table.from_pylist(MANY), stored)),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "rows.jsonl.gz": gzip.compress(jsonl(MANY)),
    "rows.jsonl.bz2": bz2.compress(jsonl(MANY)),
    "rows.jsonl.xz": lzma.compress(jsonl(MANY)),
    "rows.jsonl.zst": pa.compress(jsonl(MANY), "zstd", asbytes=True),
    "rows.zip": written(zipped),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    assert read(save(tmp_path / name, FILES[name])) == MANY
    with pytest.raises(InputError, match=f"{name} is cut short"):
        read(save(tmp_path / name, FILES[name][:-13]))


def test_the_zstd_reader_of_datasets_would_not_notice_the_cut():
    from fsspec.compression import compr

    try:
        assert compr["zstd"](io.BytesIO(FILES["rows.jsonl.zst"][:-13]), mode="rb").read() != jsonl(MANY)
    except EOFError:
        pytest.skip("this Python has a zstd reader of its own")


def test_a_csv_cut_between_fields_is_cut_short(tmp_path):
    with pytest.raises(InputError, match="cut short"):
        read(save(tmp_path / "rows.csv", "prompt,completion\nWhy?,Because.\nHow does th"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n\n", "is empty"),
        ("\n".encode("utf-16"), "is empty"),
        (gzip.compress(b""), "is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
            "is a Git LFS pointer",
        ),
        (b'\n<!DOCTYPE html>\n<html lang="en"><body>Sign in</body></html>', "is a saved web page"),
        (b"<!-- saved from url -->\n<html><head></head></html>", "is a saved web page"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "is a saved web page"),
        (b"{\\rtf1\\ansi Hello}", "is an RTF document"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "is binary.*%PDF"),
        (random.Random(0).randbytes(5000), "damaged"),
        (bytes(5000), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet", "book.txt"])
def test_what_is_not_data_gets_its_own_message(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=f"{name} .*{cause.removeprefix('is ')}"):
        reader_of(save(tmp_path / name, content))


@pytest.mark.parametrize("note", ["Moved here", "404: Not Found", '<div class="box">Sign in</div>'])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.parquet"])
def test_a_note_in_place_of_rows_is_quoted_and_not_trained_on(tmp_path, name, note):
    with pytest.raises(InputError, match=rf"{name}.*{note[-7:]}"):
        reader_of(save(tmp_path / name, note))


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3, 20])):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice([0, 1, 1, 1, 30])] = rng.choice(
            [rng.randbytes(1), b"", b'"', b"\xff", b"[", b"\0"]
        )
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.2 else data)


@pytest.mark.parametrize("name", FILES)
def test_damaged_bytes_give_rows_or_a_clear_error(tmp_path, name):
    rng, noticed = random.Random(name), 0
    for number in range(100):
        path = save(tmp_path / str(number) / name, damage(FILES[name], rng))
        try:
            noticed += bool(bad_rows(path))
        except InputError as error:
            assert name in str(error)
            noticed += 1
    assert noticed > 20


@pytest.mark.parametrize("depth", [NESTING + 1, 200_000])
@pytest.mark.parametrize("form", ["{0}\n{1}\n{0}\n", "[{0},\n{1},\n{0}]"], ids=["lines", "array"])
def test_a_row_nested_too_deep_is_a_bad_row(tmp_path, form, depth):
    def nested(levels):
        return '{"a":' + "[" * (levels - 1) + "]" * (levels - 1) + "}"

    path = save(tmp_path / "deep.json", form.format(nested(NESTING), nested(depth)))
    if form.startswith("[") and depth > 1000:
        with pytest.raises(InputError, match=r"deep\.json: the row is nested deeper than the limit"):
            read(path)
    else:
        [(place, reason)] = bad_rows(path).items()
        assert place in ("deep.json:2", "deep.json, row 2") and reason.endswith("the limit of 100 levels")


def with_a_long_row(path, before, after, opener=open):
    with opener(path, "wb") as file:
        file.writelines([before, *[b"x" * (ROW_BYTES // 8)] * 24, after])
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_row_past_the_size_limit_is_skipped_in_little_memory(tmp_path, name):
    before, after = jsonl(ROWS) + b'{"a": "', b'"}\n' + jsonl(ROWS)
    opener = partial(gzip.open, compresslevel=1) if name.endswith("gz") else open
    path = with_a_long_row(tmp_path / name, before, after, opener)
    tracemalloc.start()
    try:
        assert bad_rows(path, mode="prepared") == {f"{name}:4": "the row is longer than the limit of 32 MB"}
        assert tracemalloc.get_traced_memory()[1] < 2.9 * ROW_BYTES
    finally:
        tracemalloc.stop()
        path.unlink()


def test_a_line_past_the_size_limit_is_skipped_in_a_range_too(tmp_path):
    path = with_a_long_row(tmp_path / "a.jsonl", jsonl(ROWS) + b'{"a": "', b'"}\n' + jsonl(ROWS))
    reader = reader_of(path)
    assert reader.mode == "ranges" and rows_by_shard(reader) == [*ROWS, BadRow(ROW_TOO_LONG), *ROWS]
    path.unlink()


@pytest.mark.parametrize("size", [45 << 20, 70 << 20])
def test_a_quoted_field_of_many_lines_past_the_size_limit_is_refused(tmp_path, size):
    lines = b"A line, of prose, that goes on.\n" * (size // 32)
    path = save(
        tmp_path / "a.csv", b"prompt,completion\n" + b"Why?,So.\n" * 2 + b'Why?,"' + lines + b'"\nHow?,So.\n'
    )
    with pytest.raises(InputError, match=r"a\.csv:4: the row is longer than the limit of 32 MB"):
        read(path)
    path.unlink()


@pytest.mark.parametrize(
    ("name", "before", "after", "place"),
    [
        ("a.json", b'[{"a": 1},\n{"a": "', b'"}]', ", row 2"),
        ("a.json", b'{"data": [{"a": 1},\n{"a": "', b'"}]}', ""),
        ("a.json", b'{"a": "', b'"}', ""),
        ("a.csv", b"prompt,completion\nWhy?,So.\nWhy?,", b"\nWhy?,So.\n", ":3"),
    ],
)
def test_a_row_past_the_size_limit_is_refused_before_its_end_is_read(tmp_path, name, before, after, place):
    path = with_a_long_row(tmp_path / f"{name}.gz", before, after, partial(gzip.open, compresslevel=1))
    save(path, path.read_bytes()[: path.stat().st_size // 2])  # Reading on would find it cut short.
    with pytest.raises(InputError, match=f"{name}.gz{place}: the row is longer than the limit of 32 MB"):
        read(path)


@pytest.mark.parametrize(
    "words", ["你好，渡船几点开", "안녕하세요 여러분", "Zażółć gęślą jaźń", "Когда паром"]
)
def test_one_stray_byte_does_not_garble_a_file_in_utf8(tmp_path, words):
    row = f'{{"text": "{words}"}}\n'.encode()
    (path := tmp_path / "rows.jsonl").write_bytes(row * 50 + '{"text": "café"}\n'.encode("cp1252") + row)
    with pytest.raises(InputError, match=r"two encodings.*Line 51"):
        read(path)


@pytest.mark.parametrize("encoding", ["cp866", "iso8859-5", "koi8-u"])
def test_other_cyrillic_encodings(tmp_path, encoding):
    words = (
        "Пором відходить о шостій, її місце біля вікна" if "u" in encoding else "Паром отходит в шесть утра"
    )
    (path := tmp_path / "rows.jsonl").write_text(f'{{"text": "{words}"}}\n' * 20, encoding)
    assert read(path) == [{"text": words}] * 20


def test_colour_codes_are_text(tmp_path):
    (path := tmp_path / "log.csv").write_text("prompt,answer\n" + "\x1b[31mfailed\x1b[0m,retry\n" * 50)
    assert read(path) == [{"prompt": "\x1b[31mfailed\x1b[0m", "answer": "retry"}] * 50


@pytest.mark.parametrize("before", [3, 300])
def test_text_after_many_empty_fields_is_not_lost_in_silence(tmp_path, before):
    (path := tmp_path / "rows.csv").write_text("prompt,answer\n" + "a,b\n" * before + "c,d,,,,,lost\ne,f\n")
    assert [type(row) for row in read(path)[-2:]] == [BadRow, dict]
