import pickle

import datasets
import pytest
import torch.distributed
from datasets.distributed import split_dataset_by_node
from streams import all_tags, numbered_file, numbered_rows, plain, tags, take
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tunestream import InputError, stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def as_list(batch):
    """Workers hand tensors over one file descriptor at a time, which is slow."""
    return [{key: value.numpy() for key, value in item.items() if key != "source"} for item in batch]


def flat(batches):
    return [item for batch in batches for item in batch]


@pytest.mark.parametrize("pack", [False, True])
def test_workers_of_several_ranks_give_each_example_once_an_epoch(pack, tmp_path, tokenizer, small_shards):
    sources = [
        numbered_file(tmp_path, 1500, padding=40),
        numbered_file(tmp_path, 3, "b"),
        lambda: numbered_rows(50, "c"),
    ]
    seen = []
    for rank in range(2):
        data = stream(sources, tokenizer=tokenizer, epochs=2, pack=pack, rank=rank, world_size=2)
        seen += tags(flat(DataLoader(data, batch_size=200, num_workers=2, collate_fn=as_list)), tokenizer)
    assert sorted(seen) == sorted(2 * (all_tags(1500) + all_tags(3, "b") + all_tags(50, "c")))


def test_workers_take_turns_at_a_small_source_and_so_keep_its_order(tmp_path, tokenizer):
    data = stream(numbered_file(tmp_path, 7), tokenizer=tokenizer)
    assert plain(take(DataLoader(data, batch_size=None, num_workers=2), 21)) == plain(take(data, 21))


def test_every_rank_keeps_the_shares_even_of_a_source_with_one_row(tmp_path, tokenizer):
    sources = [
        {"path": numbered_file(tmp_path, count, tag), "weight": 1} for count, tag in [(9, "a"), (1, "b")]
    ]
    for rank in range(3):
        items = take(stream(sources, tokenizer=tokenizer, rank=rank, world_size=3), 40)
        assert sum(item["source"] == "b" for item in items) == 20


def test_ranks_split_one_file_before_the_costly_step_where_datasets_repeats_it(
    tmp_path, tokenizer, tokenised_rows, small_shards
):
    path = numbered_file(tmp_path, 2000, padding=40)
    items = list(stream(path, tokenizer=tokenizer, epochs=1, rank=0, world_size=2))
    assert sum(tokenised_rows) == len(items) == pytest.approx(1000, abs=100)

    mapped = []
    theirs = (
        datasets.Dataset.from_list(numbered_rows(100))
        .to_iterable_dataset()
        .map(lambda row: mapped.append(row) or row)
    )
    assert (len(list(split_dataset_by_node(theirs, 0, 2))), len(mapped)) == (50, 100)


def test_the_rank_comes_from_the_process_group_and_reaches_spawned_workers(tmp_path, tokenizer):
    options = {"sources": numbered_file(tmp_path, 30), "tokenizer": tokenizer, "epochs": 1}
    data, second = stream(**options), plain(stream(**options, rank=1, world_size=3))
    torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
    try:
        assert plain(data) == second and len(list(stream(**options, rank=0, world_size=1))) == 30
        as_spawned = pickle.dumps(data)
    finally:
        torch.distributed.destroy_process_group()
    assert plain(pickle.loads(as_spawned)) == second


def test_the_rank_comes_from_torchrun_before_there_is_a_process_group(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert len(list(stream(numbered_file(tmp_path, 30), tokenizer=tokenizer, epochs=1))) == 10


@pytest.mark.parametrize(("workers", "pack"), [(0, False), (2, False), (2, True)])
def test_a_stateful_loader_resumes_exactly(workers, pack, tmp_path, tokenizer):
    sources = [numbered_file(tmp_path, 700, padding=40), numbered_file(tmp_path, 9, "b")]

    def make():
        data = stream(sources, tokenizer=tokenizer, epochs=2, pack=pack, max_length=256)
        return StatefulDataLoader(data, batch_size=50, num_workers=workers, collate_fn=as_list)

    loader, resumed = make(), make()
    batches = iter(loader)
    before = flat(take(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    after = flat(resumed)
    assert plain(after) == plain(flat(batches))
    assert sorted(tags(before + after, tokenizer)) == sorted(2 * (all_tags(700) + all_tags(9, "b")))


def test_one_readers_state_is_not_replayed_by_every_worker(tmp_path, tokenizer):
    data = stream(numbered_file(tmp_path, 30), tokenizer=tokenizer)
    take(data, 5)
    data.load_state_dict(data.state_dict())
    with pytest.raises(InputError, match="StatefulDataLoader"):
        take(DataLoader(data, batch_size=None, num_workers=2), 1)
