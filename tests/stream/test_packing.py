import random

import pytest
from streams import all_tags, numbered_file, plain, tags, take
from tiny import write_jsonl

from tunestream import stream


def varied_file(folder, count, longest):
    rng = random.Random(0)
    rows = [
        {"prompt": f"[a{i}]", "completion": "blue" + " sky" * rng.randint(0, longest)} for i in range(count)
    ]
    return write_jsonl(folder / "a.jsonl", rows)


@pytest.mark.parametrize(("longest", "max_length"), [(20, 256), (300, 1024), (100, 256)])
def test_packs_are_at_least_98_percent_full_and_hold_each_example_once(
    longest, max_length, tmp_path, tokenizer
):
    path = varied_file(tmp_path, 1500, longest)
    packs = list(stream(path, tokenizer=tokenizer, max_length=max_length, epochs=1, pack=True))
    lengths = [len(pack["input_ids"]) for pack in packs]
    assert max(lengths) <= max_length and sum(lengths) >= 0.98 * max_length * len(packs)
    assert sorted(tags(packs, tokenizer)) == all_tags(1500)


def test_a_pack_is_its_examples_side_by_side(tmp_path, tokenizer):
    path, pieces = varied_file(tmp_path, 200, 150), []
    options = {"tokenizer": tokenizer, "max_length": 128, "epochs": 1}
    for pack in plain(stream(path, pack=True, **options)):
        assert pack.keys() == {"input_ids", "labels", "position_ids"}
        starts = [at for at, position in enumerate(pack["position_ids"]) if position == 0]
        assert all(pack["labels"][start] == -100 for start in starts)
        for start, stop in zip(starts, [*starts[1:], None], strict=True):
            pieces.append([column[start:stop] for column in pack.values()])
    assert sorted(pieces) == sorted(list(item.values())[:3] for item in plain(stream(path, **options)))


def test_packing_keeps_the_shares(tmp_path, tokenizer):
    sources = [
        {"path": numbered_file(tmp_path, 100), "weight": 1},
        {"path": numbered_file(tmp_path, 100, "b", padding=150), "weight": 3},
    ]
    packs = take(stream(sources, tokenizer=tokenizer, max_length=512, pack=True), 400)
    examples = stream([source["path"] for source in sources], tokenizer=tokenizer, epochs=1)
    length = {tags([item], tokenizer)[0]: len(item["input_ids"]) for item in examples}
    seen = tags(packs, tokenizer)
    assert sum(length[tag] for tag in seen if tag[0] == "b") / sum(map(length.get, seen)) == pytest.approx(
        0.75, abs=0.01
    )
