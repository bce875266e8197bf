"""`predict` and `result.predict`. tests/tasks has the other tasks' predictions."""

import csv
import datetime
import decimal
import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import COLOURS, colour_rows, write_jsonl

import tunestream
from tunestream.errors import InputError
from tunestream.inference import prediction
from tunestream.tasks.classify import Classification

ASKED = [row["prompt"] for row in colour_rows(20, seed=1)]


def lines(file):
    return [json.loads(line) for line in Path(file).read_text(encoding="utf-8").splitlines()]


def column(rows, name="prediction"):
    return [row[name] for row in rows]


@pytest.fixture
def predict(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(study, data, *more, to="out.jsonl", status=0):
        data = write_jsonl(tmp_path / "in.jsonl", data) if isinstance(data, list) else data
        _, err = command("predict", study.path, "--data", data, "--to", to, *more, status=status)
        return lines(to) if to.endswith("jsonl") and not status else None, err

    return run


@pytest.mark.parametrize(
    ("name", "file", "kept"),
    [("good", "new", ["asked"]), ("classifier", "labels-new", ["text"]), ("dpo", "pairs-new", ["prompt"])],
)
def test_rows_get_evals_answers_with_or_without_their_own(
    name, file, kept, request, project, predict, command
):
    study, rows = request.getfixturevalue(name), lines(project / f"{file}.jsonl")
    command("eval", study.path, "--data", project / f"{file}.jsonl", "--predictions", "eval.jsonl")
    bare = [{"id": n} | {key: row[key] for key in kept} for n, row in enumerate(rows)]
    found, err = predict(study, bare, "--max-new-tokens", 30)
    assert [{key: row[key] for key in bare[0]} for row in found] == bare and "is read as" not in err
    for ours, theirs in zip(found, lines("eval.jsonl"), strict=True):
        assert ours["prediction"].startswith(theirs["answer"].rstrip("\ufffd"))
        assert theirs.get("cut") or ours["prediction"] == theirs["answer"]
        assert ours.get("confidence", 0) == pytest.approx(theirs.get("confidence", 0), rel=1e-4)
    assert study.predict(bare, max_new_tokens=30) == found
    for other in (rows, column(bare, kept[0]), pd.DataFrame(bare)):
        assert column(study.predict(other, max_new_tokens=30)) == column(found)


def test_an_answer_that_ran_out_of_room_is_marked(good, predict):
    found, err = predict(good, [{"asked": ASKED[0]}], "--max-new-tokens", 2)
    assert (found[0]["prediction"], found[0]["cut"]) == (
        "It is",
        True,
    ) and "1 row whose answer was cut" in err
    assert good.predict(ASKED[:1])[0]["cut"] is False


def test_a_chat_is_answered_at_its_end_and_never_sees_its_answer(trained, project, good):
    def chat(*texts):
        return {"log": [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]}

    write_jsonl(project / "chats.jsonl", [chat(*row.values()) for row in colour_rows(40)])
    study = trained("chats", "chats.jsonl", {"prompt": "{log}"}, model=str(good.path / "best"))
    study.predict([chat("a")])
    rows = [chat("a", "b", "c") | {"rating": "bad"}, chat("a", "b", "c", "secret"), chat("a", "b", "c", "")]
    reader = study._predictor
    questions = reader._questions(prediction.Source(path="x"), prediction.Chunk(0, [], rows, []))
    for [example] in questions.examples(rows):
        prompt = reader.study.task.texts(reader._encoder, example)["prompt"]
        assert prompt.endswith("b<|im_end|>\n<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n")


def test_a_transform_may_read_the_answer_but_a_row_must_have_its_question(trained, project, good):
    (project / "steps.py").write_text(
        "def split(row):\n"
        "    return {'mr': 'Say: ' + row['q'].strip(), 'ref': row['a'].split('#')[1]}\n"
        "def keep(row):\n    return row['a']\n"
    )
    rows = [{"q": row["prompt"], "a": f"So#{row['completion']}"} for row in colour_rows(40)]
    write_jsonl(project / "raw.jsonl", rows)
    reading = {"transform": f"{project}/steps.py:split", "filter": f"{project}/steps.py:keep"}
    study = trained("steps", "raw.jsonl", reading | {"system": "Be brief."}, model=str(good.path / "best"))
    found = study.predict([{"q": ASKED[0]}, {"query": ASKED[0]}, {"q": 7}, {"q": ASKED[0], "a": "#No"}])
    assert found[0]["prediction"] == found[3]["prediction"] and found[0]["prediction"].startswith("It is")
    assert found[0].keys() == {"q", "prediction", "cut", "error"}
    assert "lacks q" in found[1]["error"] and "raised AttributeError" in found[2]["error"]


def test_plain_text_is_continued_from_its_end(trained, project):
    write_jsonl(project / "texts.jsonl", [{"text": f"{n} one two three"} for n in range(60)])
    train = {"length": "8 epochs", "method": "full", "learning_rate": 0.01}
    found = trained("texts", "texts.jsonl", {}, train=train).predict(["7 one", "7 one two"])
    assert column(found) == [" two three", " three"]


def test_a_bad_row_keeps_its_place(good, classifier, predict, tmp_path):
    texts = [json.dumps({"asked": text}) for text in (ASKED[0], " ", "x y " * 2000, ASKED[1])]
    Path("in.jsonl").write_text("\n".join([*texts[:3], '{"asked": ', '{"other": 1.10}', texts[3]]) + "\n")
    found, err = predict(good, "in.jsonl")
    assert [row["prediction"] is None for row in found] == [False, True, True, True, True, False]
    for row, words in zip(
        found[1:], ("is empty", "longer than", "in.jsonl:4: it is not valid JSON", "{asked}"), strict=False
    ):
        assert words in row["error"]
    assert "4 rows with no prediction" in err and '{"other": 1.10,' in Path("out.jsonl").read_text()
    pd.DataFrame({"text": ["the sky", "", "the sun", "a " * 2000]}).to_csv("in.csv", index=False)
    found, err = predict(classifier, "in.csv")
    assert [bool(row["error"]) for row in found] == [False, True, False, False] and "1 row too long" in err
    Path("in.csv").write_text("id,text\n" + "1,the sky\n" * 20 + "2,the sun,too\n3,the sea\n")
    found, _ = predict(classifier, "in.csv")
    assert [(row["id"], bool(row["error"])) for row in found[-2:]] == [("2", True), ("3", False)]
    tags = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8()))
    pq.write_table(pa.table({"text": ["the sky"], "tags": tags, "share": [float("nan")]}), "in.parquet")
    assert column(predict(classifier, "in.parquet")[0], "error") == [None]


def test_rows_that_lack_the_templates_column_are_refused(good, predict):
    _, err = predict(good, [{"question": ASKED[0]}], status=2)
    assert "asked" in err and '--prompt "{COLUMN}"' in err and os.listdir() == ["in.jsonl"]
    assert "(completion)" not in err
    found, _ = predict(good, [{"question": ASKED[0]}], "--prompt", "Say: {question}")
    assert column(found) == column(good.predict(ASKED[:1]))
    with pytest.raises(InputError, match="asked"):
        good.predict([{"question": ASKED[0]}])


def test_each_format_keeps_the_columns_as_they_were_saved(classifier, predict, monkeypatch):
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 2)
    own = {
        "text": ASKED[:3],
        "id": pa.array([7, None, 9], pa.int16()),
        "at": [datetime.datetime(2020, 1, n) for n in (1, 2, 3)],
        "price": [decimal.Decimal("1.10"), None, None],
        "share": pa.array([1.1, 2, 3], pa.float32()),
        "blob": [b"\xff", b"", None],
        "meta": [{"tags": ["a"]}, None, {"tags": []}],
    }
    pq.write_table(pa.table(own), "in.parquet")
    predict(classifier, "in.parquet", to="out.parquet")
    assert pq.read_table("out.parquet").select([*own]).equals(pq.read_table("in.parquet"))
    first = predict(classifier, "in.parquet")[0][0]
    assert [first[key] for key in own][1:] == [7, "2020-01-01 00:00:00", "1.10", 1.1, "/w==", {"tags": ["a"]}]
    rows = [
        {"text": "a", "n": 1, "x": 1},
        {"text": 'b,"\n', "n": 2},
        {"text": "c", "n": 2.5, "x": "y", "late": {}},
    ]
    predict(classifier, rows, to="out.parquet")
    found = pq.read_table("out.parquet").to_pydict()
    assert [found[key] for key in ("n", "x", "late")] == [[1, 2, 2.5], ["1", None, "y"], [None, None, "{}"]]
    predict(classifier, rows, to="out.csv")
    assert column(predict(classifier, "out.csv")[0], "text") == column(rows, "text")
    Path("in.csv").write_text("code;text\r\n007;Größe der Äpfel\r\nNA;süß\r\n", encoding="cp1252")
    found, _ = predict(classifier, "in.csv", "--data", "in.jsonl")
    assert [row.get("code") for row in found] == ["007", "NA", None, None, None] and found[1]["text"] == "süß"


def test_a_spreadsheet_takes_no_answer_for_a_formula(classifier, predict, monkeypatch):
    said = ["=1+1", "@x", "-1", "-a", "+a", "b"]
    monkeypatch.setattr(Classification, "predict", lambda *_: [{"answer": text} for text in said])
    predict(classifier, [{"text": text} for text in said], to="out.csv")
    found = [*csv.DictReader(Path("out.csv").read_text().splitlines())]
    assert column(found) == ["'=1+1", "'@x", "-1", "'-a", "'+a", "b"] and column(found, "text") == said


def test_no_column_and_no_input_is_overwritten(classifier, predict, project):
    [found], _ = predict(classifier, [{"text": "sky", "error": "E42"}])
    assert (found["error"], found["prediction_error"]) == ("E42", None)
    [found], err = predict(classifier, [{"text": "sky", "prediction": "old", "confidence": 2}])
    assert (found["input_prediction"], found["input_confidence"]) == ("old", 2) and "input_prediction" in err
    assert found["prediction"] in COLOURS.values() and found["confidence"] <= 1
    Path("link.jsonl").symlink_to("in.jsonl")
    for data, to in [
        ("in.jsonl", "./in.jsonl"),
        ("in.jsonl", "link.jsonl"),
        ("*.jsonl", "new.jsonl"),
        (".", "new.csv"),
        ("**/in.*", "in.jsonl"),
        (Path("in.jsonl").absolute().as_uri(), "in.jsonl"),
        ("in.jsonl", str(project / "labels-train.jsonl")),
    ]:
        assert "part of the data" in predict(classifier, data, to=to, status=2)[1]
    assert "predictions.parquet" in predict(classifier, "in.jsonl", to="out.xlsx", status=2)[1]


@pytest.mark.parametrize(("change", "again"), [(None, 12), ("row", 16), ("flag", 20), ("model", 20)])
def test_it_goes_on_as_far_as_nothing_has_changed(classifier, predict, monkeypatch, tmp_path, change, again):
    study, rows = (
        tunestream.load(shutil.copytree(classifier.path, tmp_path / "study")),
        [{"text": t} for t in ASKED],
    )
    monkeypatch.setattr(prediction, "CHUNK_ROWS", 4)
    answered, stop, own = [], [8], Classification.predict

    def counting(self, outputs):
        if len(answered) in stop:
            raise KeyboardInterrupt
        answered.extend(outputs.examples)
        return own(self, outputs)

    monkeypatch.setattr(Classification, "predict", counting)
    predict(study, rows, status=130)
    assert not Path("out.jsonl").exists()
    with Path("out.jsonl.partial").open("a") as journal:
        journal.write("half a li")
    rows[5]["text"] += "!" * (change == "row")
    flags = ["--text", "So {text}"] * (change == "flag")
    if change == "model":
        (study.path / "best" / "model.safetensors").touch()
    answered.clear(), stop.clear()
    found, _ = predict(study, rows, *flags)
    assert len(answered) == again and not Path("out.jsonl.partial").exists()
    assert found == predict(study, rows, *flags)[0]
