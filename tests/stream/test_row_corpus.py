"""The data of `tune()`: a training stream of plain rows, and the held-out ones."""

import json
import pickle
from collections import Counter
from datetime import date

import datasets
import pytest
import torch
from streams import image_folder, table_file, take

from tunestream import InputError
from tunestream.data.row_corpus import RowCorpus


def ids(rows):
    return {int(each) for each in rows[:]["id"]}


def doubled(row):
    return row | {"x": 2 * row["x"]}


def test_held_out_rows_are_never_trained_on_and_a_pickled_corpus_resumes(tmp_path):
    data = [table_file(tmp_path / "a.csv", range(300)), table_file(tmp_path / "b.csv", range(300, 400))]
    with RowCorpus(data) as corpus:
        validation, test = corpus.held_out_rows("validation"), corpus.held_out_rows("test")
        assert len(validation.rows) == len(test.rows) == len(set(test.groups)) == 40
        assert validation.sources == ["ab"[each >= 300] for each in validation.rows[:]["id"]]
        assert corpus.default_shares()["a"] == corpus.epoch_examples()["a"] / 320
        stream = corpus.rows({"a": 1, "b": 1}, seed=3)
        rows = take(stream, 1000)
        assert Counter(row["id"] < 300 for row in rows) == {True: 500, False: 500}
        assert {row["id"] for row in rows} == set(range(400)) - ids(validation.rows) - ids(test.rows)
        state, batch = json.loads(json.dumps(stream.state_dict())), next(stream.batches(16))
        copy, fingerprints = pickle.loads(pickle.dumps(corpus)), corpus.fingerprints()
    with copy:
        batches = (stream := copy.rows({"a": 1, "b": 1}, seed=3)).batches(16)
        stream.load_state_dict(state)
        assert torch.equal(next(batches)["id"], batch["id"]) and copy.fingerprints() == fingerprints
        assert ids(copy.held_out_rows("test").rows) == ids(test.rows)


def test_folds_share_out_the_groups_outside_the_test(tmp_path):
    with RowCorpus({"path": table_file(tmp_path / "a.csv", range(200)), "group": "site"}) as corpus:
        tested, seen = ids(corpus.held_out_rows("test").rows), []
        for number in range(3):
            with corpus.fold(number, 3) as fold:
                held, trained = ids(fold.held_out_rows("validation").rows), take(fold.rows(), 200)
            assert {row["id"] for row in trained} == set(range(200)) - held - tested
            assert not {row["site"] for row in trained} & {f"s{each // 10}" for each in held | tested}
            seen += held
        with pytest.raises(InputError, match="too few for 50 folds"):
            corpus.fold(0, 50)
    assert sorted([*seen, *tested]) == list(range(200))


def test_a_given_set_is_whole_transformed_alike_and_left_out_of_training(tmp_path, caplog):
    data = {"path": table_file(tmp_path / "a.csv", range(100)), "transform": doubled}
    with RowCorpus(data, test=table_file(tmp_path / "t.csv", range(95, 130))) as corpus:
        test = corpus.held_out_rows("test").rows[:]
        assert test["id"].tolist() == list(range(95, 130)) and torch.equal(test["x"], test["id"].float())
        assert max(row["id"] for row in take(corpus.rows(), 200)) < 95
        corpus.report()
    assert "5 of the examples of a have a row that is also in the test data" in caplog.text


def test_held_out_rows_may_hold_dates():
    days = [date(2020, 1, day) for day in range(1, 21)]
    with RowCorpus(datasets.Dataset.from_dict({"day": days, "id": range(20)})) as corpus:
        held = corpus.held_out_rows("test").rows[:]
    assert len(held["id"]) == 2 and held["day"] == [days[each] for each in held["id"]]


def test_a_slice_of_held_out_images_is_like_a_batch(tmp_path):
    with RowCorpus(image_folder(tmp_path / "photos", 40)) as corpus:
        held, batch = corpus.held_out_rows("validation").rows, next(corpus.rows().batches(4))
    assert held.features["label"].names == ["cat", "dog"]
    assert {name: (each.dtype, each.shape) for name, each in held[:].items()} == {
        name: (each.dtype, each.shape) for name, each in batch.items()
    }
    assert torch.equal(held[:]["image"][:, 0, 0, 0] % 2, held[:]["label"].byte())


def test_a_given_set_gets_the_order_of_columns_of_the_data_and_must_have_its_types(tmp_path):
    (data := tmp_path / "a.csv").write_text("zip,id\n" + "".join(f"{n:02},{n}\n" for n in range(20)))
    (test := tmp_path / "b.csv").write_text("id,zip\n30,07\n")
    with RowCorpus(data, test=test) as corpus:
        assert list(corpus.held_out_rows("test").rows[:]) == ["zip", "id"]
    test.write_text("id,zip\n30,12\n")
    source = {"path": data, "transform": lambda row: {"id": row["id"], "near": row["zip"] == "12"}}
    with RowCorpus(source, test=test) as corpus, pytest.raises(InputError, match='"zip" holds numbers in b'):
        corpus.held_out_rows("test")


def test_a_given_set_that_can_inherit_no_transform_is_warned_of_once(tmp_path, caplog):
    a, b, test = (table_file(tmp_path / f"{n}.csv", range(20 * n, 20 * n + 20)) for n in range(3))
    with RowCorpus([{"path": a, "transform": doubled}, b], test=test) as corpus:
        pickle.loads(pickle.dumps(corpus)).close()
    assert caplog.text.count("2 is scored as it is stored") == 1
