import copy
import errno
import gc
import multiprocessing
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import datasets
import pytest
from streams import all_tags, numbered_file, numbered_rows, plain, tags, take

from tunestream import InputError, stream
from tunestream.cli import main
from tunestream.data import encoded_source as tokenised
from tunestream.data.cache import entry
from tunestream.data.cache.folder import list_entries
from tunestream.data.reading import fingerprints
from tunestream.data.shards import reader as modes
from tunestream.data.shards import windows


@pytest.fixture
def read(tokenizer):
    return lambda source, **options: plain(stream(source, **{"tokenizer": tokenizer, "epochs": 1} | options))


def edit_in_place(path, old, new):
    """Leaves the size and the time stamp as they were."""
    path = Path(path)
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def cached_sources(folder):
    return sorted(Path(listing.about()["source"]).stem for listing in list_entries(folder))


def test_a_row_is_tokenised_once_whatever_the_seed_weights_packing_or_file_name(
    tmp_path, tokenizer, read, tokenised_rows
):
    path = numbered_file(tmp_path, 900)
    cold = read(path)
    assert read(path) == cold
    read(path, seed=5, pack=True)
    take(stream({"path": shutil.copy(path, tmp_path / "copy.jsonl"), "weight": 3}, tokenizer=tokenizer), 999)
    assert sum(tokenised_rows) == 900


def test_streaming_in_datasets_does_its_work_again_on_every_pass():
    mapped = []
    rows = (
        datasets.Dataset.from_list(numbered_rows(10))
        .to_iterable_dataset()
        .map(lambda row: mapped.append(row) or row)
    )
    assert list(rows) == list(rows) and len(mapped) == 20


def test_the_cache_fills_as_the_stream_is_read(tmp_path, tokenizer, read, tokenised_rows):
    path = numbered_file(tmp_path, 6000)
    take(stream(path, tokenizer=tokenizer), 10)
    assert 0 < sum(tokenised_rows) < 6000
    read(path, seed=1)
    assert sum(tokenised_rows) == 6000


def test_the_cache_is_arrow_that_datasets_opens(tmp_path, read, cache_folder):
    items = read(numbered_file(tmp_path, 5))
    files = [datasets.Dataset.from_file(str(file)) for file in cache_folder.glob("*/*.arrow")]
    records, tokens = sorted(files, key=lambda file: "input_ids" in file.column_names)
    assert len(records) == 5 and sorted(tokens["input_ids"][:-1]) == sorted(i["input_ids"] for i in items)


def test_an_option_that_only_datasets_knows_keeps_the_cache(tmp_path, read, tokenised_rows):
    (path := tmp_path / "a.txt").write_text("The sky.\nThe sea.\n\nThe snow.\n")
    counts = [len(read({"path": path, "load": {"sample_by": by}})) for by in ["paragraph", "document"] * 2]
    assert counts == [2, 1, 2, 1] and sum(tokenised_rows) == 3


def test_a_dataset_keeps_its_cache(read, tokenised_rows):
    assert read(datasets.Dataset.from_list(numbered_rows(90))) == read(
        datasets.Dataset.from_list(numbered_rows(90))
    )
    assert sum(tokenised_rows) == 90


def test_a_megabyte_makes_few_files(tmp_path, read, cache_folder):
    read(path := numbered_file(tmp_path, 4000, padding=55))
    assert Path(path).stat().st_size > 10**6 and len(list(cache_folder.glob("*/*"))) <= 10


def test_one_changed_byte_that_no_sample_covers_is_noticed(
    tmp_path, tokenizer, tokenised_rows, cache_folder, monkeypatch
):
    monkeypatch.setattr(modes, "RANGES_BYTES", 0)  # As for a huge file.
    monkeypatch.setattr(windows, "SHARD_ROWS", 300)
    monkeypatch.setattr(fingerprints, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(fingerprints, "_PLACES", 2)
    path = numbered_file(tmp_path, 3000)
    data = stream(path, tokenizer=tokenizer, epochs=1)
    list(data)
    shards = len(tokenised_rows)
    edit_in_place(path, b"[a1500]", b"[z1500]")
    assert set(tags(data, tokenizer)) ^ set(all_tags(3000)) == {"a1500", "z1500"}
    assert len(list_entries(cache_folder)) == 1 and sum(tokenised_rows) < 3400
    assert len(tokenised_rows) == shards + 1


def test_the_cache_of_datasets_misses_an_edit_that_keeps_size_and_time_stamp(tmp_path):
    def load():
        return datasets.Dataset.from_text(path, cache_dir=str(tmp_path / "hf"))[0]["text"]

    path = numbered_file(tmp_path, 3)
    before = load()
    edit_in_place(path, b"[a0]", b"[z0]")
    assert load() == before


def test_an_edited_transform_is_noticed(tmp_path, tokenizer):
    module = tmp_path / "steps.py"
    module.write_text("def tag(row):\n    return row | {'prompt': '[x1]'}\n")
    data = stream(
        {"path": numbered_file(tmp_path, 1), "transform": f"{module}:tag"}, tokenizer=tokenizer, epochs=1
    )
    assert tags(data, tokenizer) == ["x1"]
    edit_in_place(module, b"x1", b"y2")
    assert tags(data, tokenizer) == ["y2"]


@pytest.mark.parametrize("kind", ["file", "variable", "database"])
def test_an_edit_of_what_a_transform_reads_is_noticed(kind, tmp_path, tokenizer, tokenised_rows, monkeypatch):
    def database(statement, *values):
        with closing(sqlite3.connect(tmp_path / "tags.db")) as connection, connection:
            return connection.execute(statement, values).fetchall()

    def store(tag):
        (tmp_path / f"{kind}.txt").write_text(tag)
        monkeypatch.setenv(kind.upper(), tag)
        database("insert into tags values (?)", tag)

    look_up = {
        "file": lambda: (tmp_path / f"{kind}.txt").read_text(),
        "variable": lambda: os.environ[kind.upper()],
        "database": lambda: database("select tag from tags")[-1][0],
    }[kind]
    database("create table tags (tag)")
    source = {"path": numbered_file(tmp_path, 2), "transform": lambda row: row | {"prompt": f"[{look_up()}]"}}
    for tag in ("x1", "y2", "x1"):
        store(tag)
        assert tags(stream(source, tokenizer=tokenizer, epochs=1), tokenizer) == [tag] * 2
    assert sum(tokenised_rows) == 4


def test_a_transform_may_return_another_shape_or_an_object_that_cannot_be_pickled(tmp_path, tokenizer):
    answer = {"text": "[x1]"}
    source = {"path": numbered_file(tmp_path, 1), "transform": lambda row: answer}
    assert tags(stream(source, tokenizer=tokenizer, epochs=1), tokenizer) == ["x1"]
    for tag in ("y2", "z3"):
        answer = {"prompt": f"[{tag}]", "completion": "Yes.", "id": lambda: None}
        assert tags(stream(source, tokenizer=tokenizer, epochs=1), tokenizer) == [tag]


@pytest.mark.parametrize("change", ["prompt", "system", "max_length", "chat template", "vocabulary"])
def test_whatever_decides_the_tokens_is_noticed(change, tmp_path, tokenizer, read, cache_folder):
    source, options = {"path": numbered_file(tmp_path, 20)}, {"tokenizer": copy.deepcopy(tokenizer)}
    before = read(source, **options)
    if change == "chat template":
        options["tokenizer"].chat_template = "Hello\n" + tokenizer.chat_template
    elif change == "vocabulary":
        options["tokenizer"].add_tokens(["It is"])
    elif change == "max_length":
        options["max_length"] = len(before[0]["input_ids"]) - 3
    else:
        source |= (
            {"prompt": "Q: {prompt}", "completion": "{completion}"}
            if change == "prompt"
            else {"system": "Hi."}
        )
    after = read(source, **options)
    shutil.rmtree(cache_folder)
    assert before != after == read(source, **options)


def test_a_generator_is_cached_for_its_own_stream_alone(tokenizer, tokenised_rows, cache_folder, monkeypatch):
    monkeypatch.setattr(tokenised, "SHARDS_IN_MEMORY", 0)
    letters = iter("ab")

    def rows():
        yield from numbered_rows(200, next(letters))

    first = stream(rows, tokenizer=tokenizer, epochs=1)
    assert sorted(tags(first, tokenizer)) == sorted(tags(first, tokenizer)) == all_tags(200)
    del first
    gc.collect()
    assert sum(tokenised_rows) == 200 and not list(cache_folder.iterdir())
    assert sorted(tags(stream(rows, tokenizer=tokenizer, epochs=1), tokenizer)) == all_tags(200, "b")


@pytest.mark.parametrize("damage", ["emptied", "cut", "flipped", "swapped", "deleted"])
def test_a_damaged_entry_is_rebuilt(damage, tmp_path, read, tokenised_rows, cache_folder):
    path = numbered_file(tmp_path, 800)
    whole = read(path)
    files = sorted(cache_folder.glob("*/*.*"))
    contents = [file.read_bytes() for file in files]
    for file, content, neighbours in zip(files, contents, contents[1:] + contents[:1], strict=True):
        middle = len(content) // 2
        flipped = content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]
        damaged = {"emptied": b"", "cut": content[:middle], "flipped": flipped, "swapped": neighbours}
        file.unlink() if damage == "deleted" else file.write_bytes(damaged[damage])
    assert read(path) == read(path) == whole and sum(tokenised_rows) == 2 * 800


@pytest.mark.parametrize("trouble", ["unwritable", "disk full", "over the limit"])
def test_with_a_cache_that_takes_nothing_the_run_goes_on_and_warns_once(
    trouble, tmp_path, read, monkeypatch, caplog
):
    def no_space(part, path, replace=os.replace):
        if folder in path.parents:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(part, path)

    sources = [numbered_file(tmp_path, 3000), numbered_file(tmp_path, 50, "b")]
    expected = read(sources)
    folder = (tmp_path / "a.jsonl" if trouble == "unwritable" else tmp_path) / "cache"
    monkeypatch.setenv("TUNESTREAM_CACHE", str(folder))
    if trouble == "disk full":
        monkeypatch.setattr(entry.os, "replace", no_space)
    if trouble == "over the limit":
        monkeypatch.setenv("TUNESTREAM_CACHE_LIMIT", "200KB")
    assert read(sources) == read(sources) == expected
    assert len(caplog.messages) == 1 and str(folder) in caplog.text
    assert sum(file.stat().st_size for file in folder.glob("*/*")) <= 200_000 and not list(
        folder.glob("*/*.part")
    )


def test_the_size_limit_drops_the_least_recently_used_entry(tmp_path, read, cache_folder, monkeypatch):
    a, b, c = (numbered_file(tmp_path, 500, tag) for tag in "abc")
    read(a), read(b), read(a)
    monkeypatch.setenv("TUNESTREAM_CACHE_LIMIT", str(round(2.5 * list_entries(cache_folder)[0].size)))
    read(c)
    assert cached_sources(cache_folder) == ["a", "c"]


def test_a_limit_that_is_no_size_is_refused(tmp_path, read, monkeypatch):
    monkeypatch.setenv("TUNESTREAM_CACHE_LIMIT", "plenty")
    with pytest.raises(InputError, match="TUNESTREAM_CACHE_LIMIT"):
        read(numbered_file(tmp_path, 5))


def test_processes_fill_one_entry_together(tmp_path, read, tokenised_rows):
    path = numbered_file(tmp_path, 3000)
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=read, args=[path], kwargs={"seed": seed}) for seed in (0, 0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(read(path)) == 3000 and not tokenised_rows


def test_a_stream_outlives_the_clearing_of_its_cache(tmp_path, tokenizer, cache_folder, caplog):
    items = iter(stream(numbered_file(tmp_path, 6000), tokenizer=tokenizer, epochs=1))
    first = take(items, 5)
    shutil.rmtree(cache_folder, ignore_errors=True)
    assert sorted(tags([*first, *items], tokenizer)) == all_tags(6000)
    assert list(cache_folder.glob("*/*.arrow")) and not caplog.messages


def test_the_command_lists_and_clears_entries_and_leaves_other_files(tmp_path, read, cache_folder, capsys):
    read([numbered_file(tmp_path, 5), numbered_file(tmp_path, 5, "b")])
    (cache_folder / "tokens-of-my-own").mkdir()
    (released := cache_folder / f"tokens-{'0' * 32}").mkdir()  # As release 0.1.0 left one.
    (released / "about.json").write_text('{"source": "old.jsonl", "tokenizer": "gpt2", "max_length": 8}')
    (released / f"{'1' * 32}.arrow").write_bytes(b"")
    assert main(["cache"]) == main(["cache", "list"]) == 0
    listed = capsys.readouterr().out
    assert "3 entries" in listed and all(f"{name}.jsonl" in listed for name in ("a", "b", "old"))
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in cache_folder.iterdir()] == ["tokens-of-my-own"]
    assert main(["cache", "shred"]) == 2


def test_the_command_works_before_there_is_a_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TUNESTREAM_CACHE", str(tmp_path / "none"))
    assert main(["cache"]) == main(["cache", "clear"]) == 0
    assert "0 entries" in capsys.readouterr().out
