"""Random rows, written in each format and dialect by another library, come back unchanged."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st
from readers import jsonl, read, reader_of, rows_by_shard, rows_in, save

from tunestream.config.source import Source
from tunestream.data.shards import Reader

AWKWARD = ['"', '""', ",", ";", "\t", "|", "\n", "\r\n", " ", "\\", "{", "]", "007", "1.10", "NA", "null"]
texts = st.lists(st.sampled_from([*AWKWARD, "word", "é", "€", "\u2028", "日本", "🙂"]), max_size=12).map(
    "".join
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


def tables(cells=texts, **more):
    row = st.fixed_dictionaries({"prompt": cells.map("q{}".format), "completion": cells, **more})
    row = row.map(lambda cells: {"prompt": None, **cells})  # In the order of the header.
    return st.lists(row, min_size=1, max_size=20)


def check(path, content, rows):
    assert read(save(path, content)) == rows


encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
line_ends = st.sampled_from(["\n", "\r\n"])


@given(tables(extra=values), encodings, line_ends, st.booleans(), st.booleans())
def test_json_lines(tmp_path, rows, encoding, end, escaped, ends_the_last):
    text = end.join(json.dumps(row, ensure_ascii=escaped) for row in rows) + end * ends_the_last
    check(tmp_path / "rows.jsonl", text.encode(encoding), rows)
    # In so small a file a range is a few bytes, so every kind of byte comes to lie on an edge.
    by_ranges = reader_of(tmp_path / "rows.jsonl", mode="ranges")
    assert rows_in(by_ranges) == rows_by_shard(by_ranges) == rows


@given(
    tables(extra=values),
    encodings,
    st.sampled_from([None, 0, 2]),
    st.sampled_from(["bare", "wrapped", "deep"]),
)
def test_json_arrays(tmp_path, rows, encoding, indent, form):
    value = {
        "bare": rows,
        "wrapped": {"tags": ["a"], "data": rows, "n": 1},
        "deep": {"result": {"items": rows}},
    }
    check(tmp_path / "rows.json", json.dumps(value[form], indent=indent).encode(encoding), rows)


@given(tables())
def test_indented_objects_one_after_another(tmp_path, rows):
    check(tmp_path / "rows.jsonl", "\n".join(json.dumps(row, indent=2) for row in rows), rows)


@settings(max_examples=100)
@given(
    tables(),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_ends,
    encodings,
    st.sampled_from(["", "Help desk answers\n\n", "sep={}\n"]),
    st.booleans(),
)
def test_csv(tmp_path, rows, separator, quoting, end, encoding, above, indexed):
    rows = [{"column1": str(number), **row} for number, row in enumerate(rows)] if indexed else rows
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=end)
    writer.writerows([[""] * indexed + ["prompt", "completion"], *(row.values() for row in rows)])
    check(tmp_path / "rows.csv", (above.format(separator) + text.getvalue()).encode(encoding), rows)


@settings(max_examples=100)
@given(tables(st.lists(st.sampled_from(['"', "a", " b", ",", '"Hi"']), max_size=5).map("".join)), line_ends)
def test_tsv_without_quoting(tmp_path, rows, end):
    rows = [*rows, {"prompt": 'a 5" disk', "completion": "fits"}]
    lines = ["prompt\tcompletion", *("\t".join(row.values()) for row in rows)]
    check(tmp_path / "rows.tsv", end.join(lines) + end, rows)


@given(tables(texts.filter(lambda text: "\r" not in text and text == text.strip())))
def test_xlsx(tmp_path, rows):
    book = openpyxl.Workbook()
    for cells in [["prompt", "completion"], *(list(row.values()) for row in rows)]:
        book.active.append(cells)
    book.save(stored := io.BytesIO())
    check(tmp_path / "rows.xlsx", stored.getvalue(), rows)


@given(tables(turns=st.lists(st.fixed_dictionaries({"role": texts}), max_size=2)), st.integers(1, 9))
def test_parquet_and_arrow(tmp_path, rows, group):
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, stored := io.BytesIO(), row_group_size=group)
    check(tmp_path / "rows.parquet", stored.getvalue(), rows)
    for new in (pa.ipc.new_file, pa.ipc.new_stream):
        with new(stored := io.BytesIO(), table.schema) as writer:
            writer.write_table(table, max_chunksize=group)
        check(tmp_path / "rows.arrow", stored.getvalue(), rows)
    check(tmp_path / "rows.arrow.gz", pa.compress(stored.getvalue(), "gzip", asbytes=True), rows)


@given(
    st.lists(st.sampled_from(["word ", "\n", "\n\n", "é", "🙂", ". ", "日本語" * 9]), max_size=80),
    st.integers(16, 200),
    encodings,
    line_ends,
)
def test_passages_join_to_the_text_however_it_was_saved(tmp_path, parts, size, encoding, end):
    def passages(content):
        source = Source(path=str(save(tmp_path / "book.txt", content)))
        return [row["text"] for row in rows_in(Reader(source, passage_bytes=size))]

    text = "Once " + "".join(parts)
    assert "".join(clean := passages(text)) == text
    assert passages(text.replace("\n", end).encode(encoding)) == clean


@given(tables(), st.sampled_from(["gzip", "bz2", "xz", "zstd"]), st.integers(1, 200))
def test_compression_in_several_members_and_under_any_name(tmp_path, rows, compression, cut):
    import lzma

    pack = lzma.compress if compression == "xz" else lambda data: pa.compress(data, compression, asbytes=True)
    if compression == "bz2":
        from bz2 import compress as pack
    save(tmp_path / "rows", pack(jsonl(rows)[:cut]) + pack(jsonl(rows)[cut:]))
    assert read(tmp_path / "rows") == rows
