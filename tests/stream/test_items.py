import copy
import gc
import pickle
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import thread

import datasets
import pytest
import torch
from streams import all_tags, numbered_file, numbered_rows, plain, tags, take

from tunestream import InputError, stream


def test_an_item_holds_ids_unshifted_labels_positions_and_its_source(tmp_path, tokenizer):
    data = stream(numbered_file(tmp_path, 1), tokenizer=tokenizer, epochs=1)
    assert isinstance(data, torch.utils.data.IterableDataset)
    [item] = data
    assert item.keys() == {"input_ids", "labels", "position_ids", "source"} and item["source"] == "a"
    ids, labels = item["input_ids"], item["labels"]
    assert ids.dtype == labels.dtype == item["position_ids"].dtype == torch.int64
    assert item["position_ids"].tolist() == list(range(len(ids)))
    trained = labels != -100
    assert tokenizer.decode(ids[trained]) == "It is blue.<|im_end|>"
    assert torch.equal(labels[trained], ids[trained])


def test_each_epoch_gives_every_example_once_in_a_new_order(tmp_path, tokenizer, small_shards):
    sources = [numbered_file(tmp_path, 900), numbered_file(tmp_path, 100, "b", padding=30)]
    seen = tags(stream(sources, tokenizer=tokenizer, epochs=3), tokenizer)
    epochs = [seen[start : start + 1000] for start in (0, 1000, 2000)]
    assert len(seen) == 3000 and len(set(map(tuple, epochs))) == 3
    assert all(sorted(epoch) == all_tags(900) + all_tags(100, "b") for epoch in epochs)


def test_the_order_depends_on_the_seed_and_not_on_the_cache_or_the_file_name(tmp_path, tokenizer):
    path = numbered_file(tmp_path, 1500)
    copy = tmp_path / "copy.jsonl"
    copy.write_bytes((tmp_path / "a.jsonl").read_bytes())
    cold, warm, copied, reseeded = (
        tags(take(stream(source, tokenizer=tokenizer, seed=seed), 400), tokenizer)
        for source, seed in [(path, 0), (path, 0), (copy, 0), (path, -1)]
    )
    assert cold == warm == copied != reseeded


def test_changing_an_item_in_place_changes_no_later_one(tmp_path, tokenizer):
    items = iter(stream(numbered_file(tmp_path, 1), tokenizer=tokenizer))
    first = next(items)
    before = plain([first])
    first["input_ids"].zero_()
    assert plain([next(items)]) == before


@pytest.mark.parametrize("kind", ["dataset", "iterable", "function", "running"])
def test_python_objects_are_sources_for_any_number_of_passes(kind, tokenizer):
    rows = numbered_rows(300)
    source = {
        "dataset": lambda: datasets.Dataset.from_list(rows),
        "iterable": lambda: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        "function": lambda: lambda: iter(rows),
        "running": lambda: (row for row in rows),
    }[kind]()
    data = stream([source], tokenizer=tokenizer, epochs=2)
    first = tags(data, tokenizer)
    assert sorted(first) == sorted(2 * all_tags(300)) and tags(data, tokenizer) == first


def test_a_generator_may_use_what_works_in_one_thread_only(tokenizer, small_shards):
    def rows():
        connection = sqlite3.connect(":memory:")
        query = (
            "with recursive n(i) as (select 0 union all select i + 1 from n where i < 1999) select i from n"
        )
        for (i,) in connection.execute(query):
            yield {"prompt": f"[a{i}]", "completion": "Yes."}
        connection.close()

    assert sorted(tags(stream(rows, tokenizer=tokenizer, epochs=1), tokenizer)) == all_tags(2000)


def test_a_generator_that_fails_is_an_error_every_time_and_never_a_short_epoch(tokenizer):
    def rows():
        yield from numbered_rows(3000)
        raise RuntimeError("the database went away")

    data = stream(rows, tokenizer=tokenizer, epochs=1)
    for _ in range(2):
        with pytest.raises(InputError, match="the database went away"):
            list(data)


def test_a_stream_is_an_iterable_dataset_with_the_same_examples(tmp_path, tokenizer):
    data = stream(numbered_file(tmp_path, 50), tokenizer=tokenizer, epochs=2, pack=True, max_length=128)
    assert all(sum(row["seq_lengths"]) == len(row["labels"]) for row in data.to_iterable_dataset())
    rows = data.to_iterable_dataset().remove_columns("seq_lengths")
    assert isinstance(rows, datasets.IterableDataset) and list(rows) == plain(data)
    assert list(pickle.loads(pickle.dumps(rows.skip(2)))) == plain(data)[2:]
    assert len(list(torch.utils.data.DataLoader(rows, batch_size=None, num_workers=2))) == len(plain(data))


@pytest.mark.parametrize("pack", [False, True])
def test_trl_trains_from_a_stream_on_the_answers_alone(pack, tmp_path, tokenizer, model_folder):
    from trl import SFTConfig, SFTTrainer

    data = stream(numbered_file(tmp_path, 200), tokenizer=tokenizer, pack=pack, max_length=96)
    settings = {"max_steps": 20, "learning_rate": 0.01, "logging_steps": 1, "per_device_train_batch_size": 2}
    trainer = SFTTrainer(
        str(model_folder),
        SFTConfig(tmp_path / "out", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **settings),
        train_dataset=data.to_iterable_dataset(),
        processing_class=copy.deepcopy(tokenizer),
    )
    batch = next(iter(trainer.get_train_dataloader()))
    labels = batch["labels"][0]
    assert not pack or (batch["position_ids"][0] == 0).sum() > 1
    assert set(tokenizer.decode(labels[labels != -100]).split("<|im_end|>")) == {"It is blue.", ""}
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] / 2


def test_a_stream_in_use_can_be_pickled(tmp_path, tokenizer):
    data = stream(numbered_file(tmp_path, 50), tokenizer=tokenizer)
    items = iter(data)
    first = plain(take(items, 5))
    assert plain(take(pickle.loads(pickle.dumps(data)), 5)) == first


def test_a_dropped_iterator_leaves_no_thread_behind(tmp_path, tokenizer):
    before = set(threading.enumerate())
    data = stream(numbered_file(tmp_path, 3000), tokenizer=tokenizer)
    take(data, 3)
    assert not [thread for thread in set(threading.enumerate()) - before if "tunestream" in thread.name]


def test_collecting_a_stream_under_the_lock_of_thread_pools_is_no_deadlock(tokenizer):
    def collect():
        with thread._global_shutdown_lock:  # As inside any pool's submit().
            gc.collect()

    cycle = [iter(stream(lambda: numbered_rows(5000), tokenizer=tokenizer))]
    cycle += [next(cycle[0]), cycle]
    del cycle
    collector = threading.Thread(target=collect, daemon=True)
    collector.start()
    collector.join(600)
    assert not collector.is_alive()


def test_a_process_exits_cleanly_with_iterators_still_open(tmp_path, tokenizer):
    """`datasets` hangs or aborts at exit while one of its Parquet iterators is open."""
    datasets.Dataset.from_list(numbered_rows(20_000)).to_parquet(tmp_path / "a.parquet")
    tokenizer.save_pretrained(tmp_path)
    script = (
        "import datasets, transformers, tunestream\n"
        "tokenizer = transformers.AutoTokenizer.from_pretrained('.')\n"
        "rows = datasets.IterableDataset.from_parquet('a.parquet')\n"
        "items = iter(tunestream.stream(['a.parquet', rows], tokenizer=tokenizer))\n"
        "print(len(next(items)))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=600)
    assert (done.returncode, done.stdout.strip()) == (0, b"4") and b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ([{"path": "a.jsonl", "weight": 2}], {"epochs": 1}, "can't have a weight"),
        ([{"path": "a.jsonl", "weight": 0}], {}, "weight above 0"),
        ([], {}, "nothing to stream"),
        ("a.jsonl", {"epochs": 0}, "epochs: got 0"),
        ("a.jsonl", {"epochs": 1.5}, "epochs: got 1.5"),
        ("a.jsonl", {"max_length": 0}, "max_length: got 0"),
        ("a.jsonl", {"seed": "x"}, "seed: got 'x'"),
        ("a.jsonl", {"tokenizer": "gpt2"}, "AutoTokenizer"),
        ("a.jsonl", {"rank": 1}, "world_size: got None"),
        ("a.jsonl", {"rank": 2, "world_size": 2}, "from 0 to 1"),
    ],
)
def test_impossible_arguments_are_refused_at_once(sources, options, message, tokenizer):
    with pytest.raises(InputError, match=message):
        stream(sources, **{"tokenizer": tokenizer} | options)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_stream_leaves_the_garbage_collector_as_it_found_it(enabled, tmp_path, tokenizer):
    gc.enable() if enabled else gc.disable()
    try:
        take(stream([numbered_file(tmp_path, 2000, tag) for tag in "ab"], tokenizer=tokenizer), 300)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
