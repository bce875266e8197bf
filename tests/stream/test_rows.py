"""`stream()` without a tokenizer: tables, images and audio."""

import importlib
import io
import json
import random
import re
import shutil
import wave
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io.wavfile
import torch
from PIL import Image
from streams import image_folder, table_file, take
from tiny import write_jsonl
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from tunestream import InputError, stream
from tunestream.data.shards import reader

calls = []


def once(source, key="id", **options):
    return sorted(stream(source, epochs=1, **options), key=lambda row: row[key])


def written(path, text):
    path.write_text(text)
    return str(path)


def counted(row):
    calls.append(row["id"])
    return {"id": row["id"], "features": np.full((2, 3), row["x"], np.float32)}


def noisy(row, rng):
    return row | {"noise": [random.random(), np.random.rand(), torch.rand(1).item(), rng.random()]}


def test_numeric_columns_are_numbers_and_codes_stay_text(tmp_path):
    text = "id,x,late,gap,zip,word,long\n1,1.5,1,,12345,NA,1\n"
    text += "2,-2e1,2,3,00700,b,12345678901234567890\n3, +3 ,2.5,NA,99,c,3\n"
    assert repr(once(written(tmp_path / "a.csv", text))) == repr(
        [
            {"id": 1, "x": 1.5, "late": 1.0, "gap": None, "zip": "12345", "word": "NA", "long": "1"},
            {
                "id": 2,
                "x": -20.0,
                "late": 2.0,
                "gap": 3.0,
                "zip": "00700",
                "word": "b",
                "long": "12345678901234567890",
            },
            {"id": 3, "x": 3.0, "late": 2.5, "gap": None, "zip": "99", "word": "c", "long": "3"},
        ]
    )


def test_every_format_gives_the_same_rows(tmp_path):
    rows = [{"id": i, "x": i + 0.5, "code": f"{i:03}", "on": i > 9} for i in range(20)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for cells in [rows[0], *map(dict.values, rows)]:
        book.active.append(list(cells))
    book.save(tmp_path / "a.xlsx")
    european = "id;x;code;on\n" + "".join(f"{i};{i},5;{i:03};{i > 9}\n" for i in range(20))
    files = [tmp_path / "a.parquet", tmp_path / "a.xlsx", written(tmp_path / "a.csv", european)]
    for source in [
        *files,
        write_jsonl(tmp_path / "a.jsonl", rows),
        datasets.Dataset.from_list(rows),
        lambda: rows,
    ]:
        assert repr(once(source)) == repr(rows), source


def test_features_override_the_types(tmp_path):
    features = {"id": "string", "code": datasets.Value("int32"), "site": ["s1", "s0"]}
    source = {"path": table_file(tmp_path / "a.csv", [7, 12]), "load": {"features": features}}
    assert once(source) == [
        {"id": "12", "x": 6, "code": 12, "site": 0},
        {"id": "7", "x": 3.5, "code": 7, "site": 1},
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"load": {"features": {"cod": "string"}}}, 'no column "cod".*code'),
        ({"load": {"features": {"id": "number"}}}, "Give a type or a list of classes"),
        ({"load": {"features": {"site": ["s0"]}}}, "a.csv:12: .*'s1', and not one of the classes"),
        ({"transform": lambda row: {}}, "a.csv:2: it has no columns"),
        ({"prompt": "{id}"}, "needs a tokenizer"),
        ({"group": "sit"}, "no column 'sit'.*site"),
        ({"transform": lambda row: {"id": object()}}, "a.csv:2: .*can't be stored"),
        (
            {"transform": lambda batch: {"id": batch["id"][1:]}, "batched": True},
            "a cell for each of its 20 rows",
        ),
        (
            {"augment": lambda row: row["y"] if row["id"] == 3 else row},
            "a.csv:5: the augment .* raised KeyError",
        ),
    ],
)
def test_a_wrong_option_is_named(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        once({"path": table_file(tmp_path / "a.csv", range(20)), **options})


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_text_in_a_numeric_column_names_the_row_and_the_fix(suffix, tmp_path):
    rows = [{"id": i, "x": "oops" if i == 70 else i} for i in range(100)]
    path = tmp_path / f"a.{suffix}"
    if suffix == "csv":
        written(path, "id,x\n" + "".join("{id},{x}\n".format_map(row) for row in rows))
    else:
        write_jsonl(path, rows)
    with pytest.raises(
        InputError, match=rf"(?s)a.{suffix}:{71 + (suffix == 'csv')}: its \"x\" is 'oops'.*strict"
    ):
        once(path)
    assert once({"path": path, "strict": False}) == rows[:70] + rows[71:]
    assert once({"path": path, "load": {"features": {"x": "string"}}})[70] == rows[70]


@pytest.mark.parametrize("augment", [None, dict])
def test_batches_hold_the_rows_in_order_as_tensors(augment, tmp_path, small_shards):
    def source(name, ids, x):
        rows = [{"id": i, "x": x, "pair": [i, 0.5], "some": [i] * (1 + i % 2), "word": f"w{i}"} for i in ids]
        return {"path": write_jsonl(tmp_path / f"{name}.jsonl", rows), "augment": augment}

    sources = [source("a", range(70), 1), source("b", range(70, 75), 0.5)]
    rows, batches = list(stream(sources, epochs=1)), list(stream(sources, epochs=1, batch_size=8))
    assert [len(batch["id"]) for batch in batches] == [8] * 9 + [3]
    types = {tuple(batch[name].dtype for name in ("id", "x", "pair")) for batch in batches}
    assert types == {(torch.int64, torch.float32, torch.float32)}
    for name in rows[0]:
        cells = [cell for batch in batches for cell in batch[name]]
        assert [cell if name == "word" else cell.tolist() for cell in cells] == [row[name] for row in rows]


def test_sources_that_disagree_make_no_batch(tmp_path):
    first = table_file(tmp_path / "a.csv", range(5))
    with pytest.raises(InputError, match='"code" holds numbers in b, and text in a'):
        next(iter(stream([first, written(tmp_path / "b.csv", "id,x,code,site\n1,2,3,s0\n")], batch_size=4)))
    with pytest.raises(InputError, match='Only some rows have the column "code"'):
        next(iter(stream([first, written(tmp_path / "c.csv", "id,x\n1,2\n3,4\n")], batch_size=7)))


def test_weights_are_shares_of_rows(tmp_path):
    a, b = table_file(tmp_path / "a.csv", range(10)), table_file(tmp_path / "b.csv", range(10, 99))
    rows = take(stream([{"path": a, "weight": 3}, {"path": b, "weight": 1}]), 400)
    counts = np.cumsum([row["id"] < 10 for row in rows])
    assert np.abs(counts - 0.75 * np.arange(1, 401)).max() <= 1


def test_a_transform_is_lazy_and_cached(tmp_path, small_shards):
    source = {"path": table_file(tmp_path / "a.csv", range(1000)), "transform": counted}
    calls.clear()
    row = next(iter(stream(source)))
    assert len(calls) < 150 and np.array_equal(row["features"], np.full((2, 3), row["id"] / 2))
    calls.clear()  # The values that a transform refers to are part of its key.
    once(source)
    calls.clear()
    batch = next(iter(stream(source, batch_size=1000, seed=1)))
    assert calls == list(range(32)), "Only the first rows are checked."
    assert batch["features"].shape == (1000, 2, 3) and torch.equal(
        batch["features"][:, 1, 2], batch["id"] / 2
    )


def test_a_changed_value_of_a_transform_renews_the_cache(tmp_path):
    path = table_file(tmp_path / "a.csv", range(100))
    for most in (90, 80):
        rows = once({"path": path, "transform": lambda row, most=most: {"id": min(row["id"], most)}})
        assert rows[-1] == {"id": most}


def test_an_edit_of_a_module_or_a_file_that_a_transform_uses_renews_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    Path("looks_up.py").write_text(
        "import prices\n"
        "def priced(row):\n"
        "    return row | {'price': prices.of(row['id']), 'note': open(f\"{row['id'] // 90}.txt\").read()}"
    )
    Path("0.txt").write_text("early")
    source = {"path": table_file(tmp_path / "a.csv", range(300)), "transform": "looks_up:priced"}
    for price, factor, note in ((1, 1, "old"), (20, 1, "old"), (20, 30, "old"), (20, 30, "newer")):
        Path("prices.py").write_text(
            f"TABLE = [0] * 299 + [{price}]\ndef of(at): return TABLE[at] * {factor}"
        )
        for number in (1, 2, 3) if (price, note) in ((1, "old"), (20, "newer")) else ():
            Path(f"{number}.txt").write_text(note)
        importlib.reload(importlib.import_module("prices"))
        last = once(source)[-1]
        assert (last["price"], last["note"]) == (price * factor, note)


def test_batches_have_the_first_source_s_order_of_columns(tmp_path):
    sources = [written(tmp_path / "a.csv", "x,y\n1,2\n"), written(tmp_path / "b.csv", "y,x\n4,3\n")]
    assert {tuple(batch) for batch in take(stream(sources, batch_size=1), 4)} == {("x", "y")}


def test_a_data_frame_is_a_source():
    frame = pd.DataFrame({"id": [1, 2], "zip": ["007", None], 3: pd.Categorical(["a", "b"])}, index=[7, 5])
    assert once(frame) == [{"id": 1, "zip": "007", "3": "a"}, {"id": 2, "zip": None, "3": "b"}]
    with pytest.raises(InputError, match=r"column id.*one type"):
        once(pd.DataFrame({"id": [1, "a"]}))


def test_a_random_transform_gets_a_warning(tmp_path, caplog):
    path = table_file(tmp_path / "a.csv", range(9))
    once({"path": path, "transform": dict})
    assert not caplog.text
    once({"path": path, "transform": lambda row: {"id": random.random()}})
    assert "Do random steps in `augment`" in caplog.text


def test_a_batched_transform_gets_columns_after_the_filter(tmp_path):
    source = {"path": table_file(tmp_path / "a.csv", range(50)), "filter": lambda row: row["id"] % 2}
    source |= {"transform": lambda batch: {"id": 2 * torch.tensor(batch["id"])}, "batched": True}
    assert once(source) == [{"id": 2 * i} for i in range(1, 50, 2)]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_an_augmented_stream_resumes_at_every_position(batch_size, tmp_path):
    def plain(items):
        return [{name: np.asarray(cell).tolist() for name, cell in item.items()} for item in items]

    sources = [{"path": table_file(tmp_path / "a.csv", range(7)), "augment": noisy, "weight": 2}]
    sources.append({"path": table_file(tmp_path / "b.csv", range(7, 10)), "augment": noisy})
    data, items, states = stream(sources, batch_size=batch_size), [], []
    for item in data:
        items.append(item)
        states.append(json.dumps(data.state_dict()))
        if len(items) == 16:
            break
    for done, state in enumerate(states[:-1], 1):
        (data := stream(sources, batch_size=batch_size)).load_state_dict(json.loads(state))
        assert plain(take(data, 16 - done)) == plain(items[done:])


def test_augmentation_differs_by_row_and_epoch_and_leaves_the_generators_alone(tmp_path):
    source = {"path": table_file(tmp_path / "a.csv", range(10)), "augment": noisy}
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    rows = list(stream(source, epochs=2))
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert len({value for row in rows for value in row["noise"]}) == 20 * 4
    ranks = [row for rank in (0, 1) for row in stream(source, epochs=2, rank=rank, world_size=2)]
    assert sorted(map(repr, ranks)) == sorted(map(repr, rows))


def test_a_state_is_refused_after_the_transform_changed(tmp_path):
    path = table_file(tmp_path / "a.csv", range(10))
    take(data := stream({"path": path, "transform": dict}), 3)
    with pytest.raises(InputError, match="returns other rows"):
        stream({"path": path, "transform": counted}).load_state_dict(data.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_workers_share_out_the_batches_and_resume(tmp_path, small_shards):
    path = table_file(tmp_path / "a.csv", range(400))
    loader = DataLoader(stream(path, epochs=1, batch_size=16), batch_size=None, num_workers=2)
    assert sorted(torch.cat([batch["id"] for batch in loader]).tolist()) == list(range(400))
    first, second = (
        StatefulDataLoader(stream(path, batch_size=16), batch_size=None, num_workers=2) for _ in "ab"
    )
    take(batches := iter(first), 5)
    second.load_state_dict(first.state_dict())
    assert [each["id"].tolist() for each in take(second, 30)] == [
        each["id"].tolist() for each in take(batches, 30)
    ]


@pytest.mark.parametrize("form", ["folder", "zip", "glob", "parquet", "dataset", "paths"])
def test_images_come_with_their_classes(form, tmp_path):
    source = image_folder(tmp_path / "photos", 12)
    (tmp_path / "photos/notes.txt").write_text("Taken in May.")
    files = sorted(map(str, Path(source).glob("*/*.png")))
    labels = [int("dog" in Path(file).parts) for file in files]
    if form == "zip":
        source = shutil.make_archive(source, "zip", tmp_path, "photos")
    elif form == "glob":
        source += "/*/*.png"
    elif form == "parquet":
        cells = [{"bytes": Path(file).read_bytes(), "path": None} for file in files]
        pq.write_table(pa.table({"image": cells, "label": labels}), source := tmp_path / "a.parquet")
    elif form == "dataset":
        source = datasets.Dataset.from_dict({"image": files, "label": labels}).cast_column(
            "image", datasets.Image()
        )
    elif form == "paths":
        path = written(tmp_path / "a.csv", "file,label\n" + "".join(map("{},{}\n".format, files, labels)))
        source = {
            "path": path,
            "transform": lambda row: {"image": Image.open(row["file"]), "label": row["label"]},
        }
    rows = list(stream(source, epochs=1))
    assert sorted((row["image"].getpixel((5, 3)), row["label"]) for row in rows) == [
        ((i, 1, 2), i % 2) for i in range(12)
    ]
    [batch] = stream(source, epochs=1, batch_size=12)
    assert batch["image"].shape == (12, 3, 4, 6) and batch["image"].dtype == torch.uint8
    assert batch["image"][:, :, 0, 0].tolist() == [list(row["image"].getpixel((0, 0))) for row in rows]


def test_a_folder_with_a_table_among_its_images_is_read_as_the_table(tmp_path, monkeypatch):
    monkeypatch.chdir(image_folder(tmp_path / "photos", 6))
    written(tmp_path / "photos/metadata.csv", "id,photo\n1,cat/004.png\n2,dog/005.png\n")
    rows = once({"path": tmp_path / "photos", "load": {"features": {"photo": "image"}}})
    assert [row["photo"].getpixel((0, 0))[0] for row in rows] == [4, 5]


@pytest.mark.parametrize(("limit", "name"), [("RANGES_BYTES", "a.jsonl"), ("PREPARED_BYTES", "a.csv")])
def test_a_large_source_is_typed_and_resumes(limit, name, tmp_path, monkeypatch, small_shards):
    monkeypatch.setattr(reader, limit, 100)
    rows = once(path := table_file(tmp_path / "a.csv", range(300)))
    path = write_jsonl(tmp_path / name, rows) if name == "a.jsonl" else path
    first = take(items := iter(data := stream(path, epochs=1)), 130)
    (resumed := stream(path, epochs=1)).load_state_dict(state := data.state_dict())
    assert state["progress"]["sources"][0]["mode"] != "prepared"
    assert list(resumed) == (rest := list(items)) and sorted(first + rest, key=lambda row: row["id"]) == rows
    assert rows[7] == {"id": 7, "x": 3.5, "code": "007", "site": "s0"}


def test_an_edited_image_is_read_again_and_a_damaged_one_is_named(tmp_path):
    folder = image_folder(tmp_path / "photos", 80)
    once(folder, "label")
    Image.new("RGB", (6, 4), (200, 1, 2)).save(last := tmp_path / "photos/dog/079.png")
    assert max(row["image"].getpixel((0, 0))[0] for row in once(folder, "label")) == 200
    last.write_bytes(last.read_bytes()[:45])
    with pytest.raises(InputError, match=r"dog/079.png: its \"image\" is no image .* Replace it"):
        once(folder, "label")
    assert len(once({"path": folder, "strict": False}, "label")) == 79


def test_images_of_several_sizes_and_modes_are_batched_after_a_transform(tmp_path):
    folder = image_folder(tmp_path / "photos", 4)
    Image.new("RGB", (300, 300), (9, 9, 9)).save(tmp_path / "photos/cat/large.jpg")
    Image.new("RGB", (6, 4), (255, 0, 0)).convert("P").save(tmp_path / "photos/cat/palette.gif")
    Image.new("RGBA", (6, 4), (7, 7, 7, 7)).save(tmp_path / "photos/cat/alpha.png")
    colours = {row["image"].getpixel((0, 0)) for row in once(folder, "label")}
    assert colours >= {(9, 9, 9), (255, 0, 0), (7, 7, 7, 7)}
    with pytest.raises(InputError, match=r"(?s)differ, such as.*resize"):
        next(iter(stream(folder, batch_size=7)))
    source = {"path": folder, "transform": lambda row: {"image": row["image"].convert("L").resize((8, 8))}}
    assert next(iter(stream(source, batch_size=7)))["image"].shape == (7, 1, 8, 8)


def test_a_transform_that_makes_large_rows_gets_small_shards(tmp_path):
    def large(row):
        Path(tmp_path, f"{row['id']}.seen").touch()
        return {"id": row["id"], "image": Image.new("L", (512, 512))}

    source = {"path": table_file(tmp_path / "a.csv", range(200)), "transform": large}
    next(iter(stream(source)))
    assert len(list(tmp_path.glob("*.seen"))) < 100
    assert sorted(row["id"] for row in stream(source, epochs=1)) == list(range(200))


def test_folders_with_different_classes_need_the_list_of_all(tmp_path):
    folders = [image_folder(tmp_path / "a", 4), image_folder(tmp_path / "b", 3, ["dog"])]
    with pytest.raises(InputError, match="a and b have different classes"):
        once(folders, "label")
    sources = [{"path": folder, "load": {"features": {"label": ["cat", "dog"]}}} for folder in folders]
    assert Counter(row["label"] for row in once(sources, "label")) == {0: 2, 1: 5}


def test_audio_comes_as_its_bytes_and_path(tmp_path):
    for name, frames in (("no", 10), ("yes", 20)):
        (tmp_path / "words" / name).mkdir(parents=True)
        with wave.open(str(tmp_path / "words" / name / "1.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(2 * frames))

    def frames(row):
        with wave.open(io.BytesIO(row["audio"]["bytes"])) as file:
            return {"label": row["label"], "frames": file.getnframes(), "path": row["audio"]["path"][-8:]}

    rows = once({"path": tmp_path / "words", "transform": frames}, "label")
    assert rows == [
        {"label": 0, "frames": 10, "path": "no/1.wav"},
        {"label": 1, "frames": 20, "path": "es/1.wav"},
    ]

    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    exec(re.search(r"def decode\(row\):.*?(?=```)", manual, re.S)[0], names := {"io": io, "scipy": scipy})
    stored = datasets.Dataset.from_list(once(tmp_path / "words", "label")).cast_column(
        "audio", datasets.Audio()
    )
    streamed = stored.to_iterable_dataset().cast_column("audio", datasets.Audio(decode=False))
    for path in (tmp_path / "words", stored, streamed):
        rows = once({"path": path, "transform": names["decode"]}, "label")
        assert [(row["samples"].shape, row["rate"]) for row in rows] == [((10,), 8000), ((20,), 8000)]
