"""Globs, folders, archives and Python objects."""

import gzip
import itertools
import os
import threading
import zipfile

import datasets
import pytest
from readers import ROWS, jsonl, numbered, places, read, reader_of, rows_by_shard, rows_in, save

from tunestream.data.shards import reader as modes
from tunestream.errors import InputError

MANY = numbered(500)


def test_a_glob_reads_its_files_in_order_whatever_their_formats(tmp_path, caplog):
    folder = tmp_path / "data [old]"
    save(folder / "b.jsonl.gz", gzip.compress(jsonl(MANY)))
    save(folder / "a.jsonl", jsonl(ROWS))
    save(folder / "c.jsonl", "")
    datasets.Dataset.from_list(ROWS).to_parquet(folder / "a.jsonl.parquet")
    save(folder / "a.jsonl.txt", "text,label\nHi,7\n")
    reader = reader_of(folder / "*.jsonl*[!z]")
    assert rows_in(reader) == [*ROWS, {"text": "Hi", "label": "7"}]
    reader = reader_of(folder / "*.jsonl*")
    assert rows_in(reader) == rows_by_shard(reader) == ROWS + ROWS + MANY
    assert places(reader)[-1].startswith(f"{folder}/b.jsonl.gz:")
    assert "c.jsonl" in caplog.text


def test_a_folder_is_its_data_files_without_the_other_splits(tmp_path, caplog):
    for name, rows in {"train.jsonl": ROWS, "more/extra.jsonl": MANY, "test.jsonl": MANY[:1]}.items():
        save(tmp_path / name, jsonl(rows))
    for name in ("README.md", "LICENSE", ".git/config.json", "make.py", "notes.txt"):
        save(tmp_path / name, "Not rows.")
    assert read(tmp_path) == MANY + ROWS
    assert "test.jsonl" in caplog.text and "notes.txt" in caplog.text
    assert read(tmp_path, load={"split": "test"}) == MANY[:1]


@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_a_study_among_its_data_is_not_read(tmp_path, pattern):
    save(tmp_path / "rows.jsonl", jsonl(ROWS))
    save(tmp_path / "study.db", b"")  # Another program's.
    for name in ("study.db", "result.json", "best/tokenizer.json"):
        save(tmp_path / "run" / name, jsonl(MANY))
    assert read(tmp_path / pattern) == ROWS


def test_many_files_lose_no_row(tmp_path):
    shards = [numbered(20 + 7 * number, 1000 * number) for number in range(40)]
    for number, rows in enumerate(shards):
        save(tmp_path / f"{number:02}.jsonl", gzip.compress(jsonl(rows)) if number == 30 else jsonl(rows))
    assert read(tmp_path) == [row for rows in shards for row in rows]
    save(tmp_path / "20.jsonl", "<html>")
    with pytest.raises(InputError, match=r"20\.jsonl is a saved web page"):
        read(tmp_path)


def test_a_zip_is_read_as_a_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "rows.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("set/b.jsonl", jsonl(MANY) + b"oops\n")
        archive.writestr("set/a.jsonl.gz", gzip.compress(jsonl(ROWS)))
        archive.writestr("__MACOSX/set/._b.jsonl", b"\0\5\x16\7")
        archive.writestr("set/README.txt", "Not rows.")
    reader = reader_of(tmp_path / "rows.zip")
    assert rows_in(reader)[:-1] == ROWS + MANY
    assert places(reader)[-1].endswith("rows.zip/set/b.jsonl:501")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("trian.jsonl", 'no such file or folder. Did you mean "train.jsonl"'),
        ("*.csv", "matches no files"),
        ("hollow/trian", "no such file or folder"),
        ("hollow", "holds no data files"),
    ],
)
def test_a_path_that_leads_to_no_data_says_so(tmp_path, monkeypatch, path, message):
    save(tmp_path / "train.jsonl", jsonl(ROWS))
    (tmp_path / "hollow").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        read(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_can_be_read_more_than_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(jsonl(MANY),), daemon=True).start()
    reader = reader_of(pipe)
    assert rows_in(reader) == rows_in(reader) == MANY


def test_folders_from_save_to_disk(tmp_path):
    dataset = datasets.Dataset.from_list(MANY)
    dataset.save_to_disk(tmp_path / "one", num_shards=3)
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"prompt": "left in a cache file"})
    datasets.DatasetDict(train=dataset, test=dataset.take(2)).save_to_disk(tmp_path / "two")
    assert read(tmp_path / "one") == read(tmp_path / "two") == MANY
    assert read(tmp_path / "two", load={"split": "test"}) == MANY[:2]


def test_options_that_only_datasets_knows_are_passed_on(tmp_path):
    path = save(tmp_path / "lines [1].txt", "One.\nTwo.\n")
    assert read(path, load={"sample_by": "line"}) == [{"text": "One."}, {"text": "Two."}]
    assert read("json", load={"data_files": str(save(tmp_path / "a.jsonl", jsonl(ROWS)))}) == ROWS
    with pytest.raises(InputError, match="smaple_by"):
        read(path, load={"smaple_by": "line"})


def test_a_dataset_is_read_by_index_and_known_by_its_content():
    dataset = datasets.Dataset.from_list(MANY)
    assert read(dataset.select(range(499, -1, -1))) == MANY[::-1]
    assert read(datasets.DatasetDict(train=dataset)) == MANY
    assert reader_of(dataset).digest() == reader_of(datasets.Dataset.from_list(MANY)).digest()
    edited = datasets.Dataset.from_list([*MANY[:-1], {**MANY[-1], "prompt": "Question 000?"}])
    assert reader_of(edited).windows.shard(0, 0).digest != reader_of(dataset).windows.shard(0, 0).digest
    assert reader_of(edited).fingerprint() != reader_of(dataset).fingerprint()


def test_a_dataset_with_a_transform_of_its_own_has_no_identity():
    dataset = datasets.Dataset.from_list(MANY).with_transform(lambda batch: {"text": batch["prompt"]})
    assert read(dataset) == [{"text": row["prompt"]} for row in MANY]
    assert reader_of(dataset).entry.is_temporary


def test_class_labels_print_as_their_names_and_compare_as_numbers(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"])
    )
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path / "rows.parquet"):
        labels = [row["label"] for row in read(source)]
        assert labels == [1, 0, None] and list(map(str, labels[:2])) == ["good", "bad"]


def test_iterables_have_no_identity_and_can_be_read_again():
    def reusing_one_row():
        row = {}
        for each in MANY:
            row.update(each)
            yield row

    iterable = datasets.Dataset.from_list(MANY).to_iterable_dataset(num_shards=3)
    for source in (iterable, reusing_one_row, reusing_one_row(), iter(MANY)):
        reader = reader_of(source)
        assert (reader.mode, reader.fingerprint()) == ("streamed", None)
        assert rows_in(reader) == rows_in(reader) == MANY


def test_a_running_generator_serves_a_second_reader_too():
    running = (row for row in MANY)
    assert read(running) == read(running) == MANY


def test_an_endless_generator_is_read_only_as_far_as_asked():
    count = itertools.count()
    reader = reader_of(lambda: ({"text": str(number)} for number in count))
    next(reader.in_order(1))
    assert next(count) == 1024


def test_a_filter_keeps_the_places_of_rows_and_a_transform_runs_only_for_rows(tmp_path):
    seen = []

    def shout(row):
        seen.append(row)
        return {"text": row["completion"].upper()}

    path = save(tmp_path / "rows.jsonl", jsonl(ROWS))
    reader = reader_of(
        path, filter=lambda row: "?" in row["prompt"] and row["completion"] != "007", transform=shout
    )
    assert reader.windows.shard(0, 0).records() and reader.fingerprint() and not seen
    assert rows_in(reader) == [{"text": "FRÜH, UM FÜNF."}, None, {"text": "ZWÖLF € JE PERSON"}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transform": lambda row: row["nope"]}, r"rows\.jsonl:1: the transform .* raised KeyError: 'nope'"),
        ({"transform": lambda row: None}, "returned None. It must return the row"),
        (
            {"filter": lambda row: 1 / (row["completion"] != "007")},
            r"rows\.jsonl:2: the filter .* ZeroDivision",
        ),
    ],
)
def test_a_faulty_function_is_named_with_its_row(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        read(save(tmp_path / "rows.jsonl", jsonl(ROWS)), **settings)


def test_a_generator_that_raises_is_named():
    with pytest.raises(InputError, match="raised ZeroDivisionError"):
        read(lambda: ({"text": 1 / number} for number in (1, 0)))


def message(chat, turn):
    return {"chat_id": chat, "role": ["user", "assistant"][turn % 2], "content": f"Turn {turn} of {chat}."}


def chats(lengths):
    return [
        {"chat_id": chat, "messages": [message(chat, turn) for turn in range(length)]}
        for chat, length in enumerate(lengths)
    ]


def test_messages_are_joined_wherever_they_lie_and_without_being_told(tmp_path):
    rows = [message(chat, turn) for turn in range(4) for chat in range(100)]
    path = save(tmp_path / "log.jsonl", jsonl(rows))
    assert read(path, conversation="chat_id") == read(path) == chats([4] * 100)
    assert read(lambda: iter(rows), conversation="chat_id") == chats([4] * 100)
    with pytest.raises(InputError, match=r'no column "chat" .* Did you mean "chat_id"'):
        read(path, conversation="chat")


def test_the_filter_and_transform_see_each_stored_message(tmp_path):
    path = save(tmp_path / "log.jsonl", jsonl([message(0, 0), message(1, 1), message(0, 1), message(0, 2)]))
    settings = {
        "filter": lambda row: row["role"] == "user",
        "transform": lambda row: {"said": row["content"]},
    }
    expected = {"chat_id": 0, "messages": [{"said": "Turn 0 of 0."}, {"said": "Turn 2 of 0."}]}
    assert read(path, conversation="chat_id", **settings) == [expected, None]


@pytest.mark.parametrize("is_file", [True, False])
def test_a_streamed_source_joins_adjacent_messages_across_windows(tmp_path, monkeypatch, is_file):
    monkeypatch.setattr(modes, "FILE_WINDOWS", (1,))

    def reader(rows):
        source = save(tmp_path / "log.jsonl", jsonl(rows)) if is_file else lambda: iter(rows)
        return reader_of(source, mode="streamed", conversation="chat_id")

    expected = chats([2, 300, 1, 64, 5, 7, 1300] * 3)
    rows = [message for chat in expected for message in chat["messages"]]
    assert rows_in(reader(rows)) == rows_by_shard(reader(rows)) == expected
    with pytest.raises(InputError, match=r':3: the conversation "0" goes on after another'):
        rows_in(reader([rows[0], rows[2], *rows[1:]]))


def test_a_shard_has_whole_conversations(tmp_path):
    rows = [message(chat, turn) for turn in range(2) for chat in range(3000)]
    reader = reader_of(save(tmp_path / "log.jsonl", jsonl(rows)))
    assert reader.windows.window(0).shards > 1 and rows_by_shard(reader) == chats([2] * 3000)
