"""What tells a source's data and functions from any others."""

import gzip
import io
import json
import os
import re
import sys

import datasets
import pandas as pd
import pytest
from readers import jsonl, numbered, read, reader_of, save

from tunestream.data.content import checked, start_hashing
from tunestream.data.shards import Reader
from tunestream.errors import InputError
from tunestream.migrations.hashes import format_1_fingerprint

ROWS = numbered(3000)


def stored(name):
    frame = pd.DataFrame(ROWS)
    if name.endswith("parquet"):
        frame.to_parquet(data := io.BytesIO(), compression=None, use_dictionary=False, data_page_size=2000)
        return data.getvalue()
    if name.endswith("arrow"):
        frame.to_feather(data := io.BytesIO(), compression="uncompressed")
        return data.getvalue()
    texts = {"json": json.dumps(ROWS), "csv": frame.to_csv(index=False), "txt": "\n\n".join(frame.completion)}
    return texts[name[2:]].encode() if name[2:] in texts else jsonl(ROWS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("mode", ["prepared", "streamed"])
def test_one_changed_byte_is_noticed_and_a_copy_is_the_same_data(tmp_path, name, mode):
    before = reader_of(path := save(tmp_path / name, stored(name)))
    stamp, hashes = path.stat(), (before.fingerprint(), before.digest())
    copy = reader_of(save(tmp_path / "elsewhere" / f"copy of {name}", stored(name)))
    assert (copy.fingerprint(), copy.digest()) == hashes and "1500!" not in str(read(path, mode=mode))

    save(path, stored(name).replace(b"Answer 1500.", b"Answer 1500!"))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert "1500!" in str(read(path, mode=mode)) and reader_of(path).digest() not in hashes


def test_options_that_give_other_rows_are_noticed(tmp_path):
    path = save(tmp_path / "a.csv", "cat,Katze\ndog,Hund\n")
    assert [len(read(path, load={"header": header})) for header in (0, False, 0)] == [1, 2, 1]


def test_an_edit_inside_a_compressed_file_is_noticed(tmp_path):
    assert read(save(tmp_path / "a.gz", gzip.compress(jsonl(ROWS)))) == ROWS
    assert "1500!" in str(
        read(save(tmp_path / "a.gz", gzip.compress(jsonl(ROWS).replace(b"1500.", b"1500!"))))
    )


@pytest.mark.parametrize("mode", ["prepared", "ranges", "streamed"])
def test_rows_never_come_from_other_bytes_than_were_hashed(tmp_path, mode):
    reader = reader_of(path := save(tmp_path / "a.jsonl", jsonl(ROWS)), mode=mode)
    save(path, jsonl(ROWS).replace(b"Answer 1500.", b"Answer 1500!"))
    with pytest.raises(InputError, match="changed while it was being read"):
        reader.windows.shard(0, 0).records()


MAIN = """
import os, re, functools
import wording
from wording import greet
SUFFIX = "!"
PATTERN = re.compile("a+")
class Style:
    def apply(self, text):
        return text.upper()
@functools.cache
def cached(text):
    return text * 2
def change(row, times=1):
    import late
    table = open(os.path.join(os.path.dirname(__file__), "table.txt")).read()
    text = PATTERN.sub("", greet(row["prompt"])) + SUFFIX * times + wording.ENDINGS["x"] + late.mark()
    return {"text": cached(Style().apply(text)) + table + os.environ.get("TONE", "")}
"""
MODULES = {
    "steps.py": MAIN,
    "wording.py": 'ENDINGS = {"x": "y"}\ndef inner(): return "Hi"\ndef greet(text): return inner() + text\n',
    "late.py": 'def mark(): return "m"\n',
    "table.txt": "one",
}


@pytest.fixture
def after(tmp_path, monkeypatch):
    """What `look` finds in a reader of the source, with an edit in the transform's files."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = save(tmp_path / "rows.jsonl", jsonl(ROWS[:3]))

    def found(look, old="", new=""):
        for name, code in MODULES.items():
            save(tmp_path / name, code.replace(old, new))
        try:
            return look(reader_of(path, transform=f"{tmp_path}/steps.py:change"))
        finally:
            for name in [name for name in sys.modules if re.fullmatch("wording|late|steps_.{12}", name)]:
                del sys.modules[name]

    return found


def outputs_of(reader):
    reader.note_output(0, 0, reader.rows(reader.windows.shard(0, 0).records()))
    return reader.outputs


@pytest.mark.parametrize("look", [outputs_of, format_1_fingerprint])
@pytest.mark.parametrize(
    "edit",
    [("upper", "lower"), ("* 2", "* 3"), ("times=1", "times=2"), ('"Hi"', '"Ho"'), ('"m"', '"n"')],
    ids=str,
)
def test_an_edit_to_any_function_that_a_transform_reaches_is_noticed(after, look, edit):
    assert after(look) == after(look, "SUFFIX = ", "SEED = 3\nSUFFIX = ") != after(look, *edit)


def test_an_edit_of_a_transform_is_noticed_even_if_the_first_rows_stay_the_same(after):
    edit = "    import late", "    import late\n    row = row or {}"
    assert after(outputs_of) == after(outputs_of, *edit)
    assert after(Reader.fingerprint) != after(Reader.fingerprint, *edit)


def test_the_fingerprint_of_a_transform_stays_as_format_1_has_stored_it(after):
    assert after(format_1_fingerprint) == "e535d2c4f8fe4f3310b482083b819b37"


def test_datasets_would_miss_an_edit_to_an_imported_function(tmp_path, monkeypatch):
    from datasets.fingerprint import Hasher

    monkeypatch.syspath_prepend(save(tmp_path / "imported.py", "def change(row): return 1").parent)
    change = __import__("imported").change
    before = Hasher.hash(change)
    change.__code__ = change.__code__.replace(co_consts=(None, 2))
    assert Hasher.hash(change) == before


def test_every_row_of_a_long_dataset_is_hashed():
    rows = ROWS * 10  # More than the quick hash covers.
    stored = start_hashing(reader_of(datasets.Dataset.from_list(rows)))()
    pieces = [datasets.Dataset.from_list(piece) for piece in (rows[:1], rows[:777], rows[777:])]
    assert checked("a", reader_of(datasets.concatenate_datasets(pieces).skip(1)), stored, None) == stored
    edited = datasets.Dataset.from_list([*rows[:600], rows[0], *rows[601:]])
    with pytest.raises(InputError, match="The data of a has changed"):
        checked("a", reader_of(edited), stored, None)


def test_fingerprints_stay_as_studies_have_stored_them(tmp_path):
    assert (
        reader_of(save(tmp_path / "a.jsonl", jsonl(ROWS))).fingerprint() == "bfa942fbe9af37883aa5cddce0692089"
    )
