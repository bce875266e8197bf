"""`validation`, `test` and `guard` are read through the training source's templates."""

import pytest
from studies import inspected
from tiny import write_jsonl

from tunestream import InputError
from tunestream.config.load import load_study
from tunestream.text.inheritance import with_inherited_templates

TICKETS = {"system": "Be brief.", "prompt": "Ticket: {ask}", "completion": "{say}", "group": "shop"}
COLUMNS = {
    "tickets": ["ask", "say", "shop"],
    "sums": ["question", "answer"],
    "plain": ["prompt", "completion"],
    "renamed": ["ask", "response"],
    "prose": ["text"],
}


@pytest.fixture
def source(tmp_path):
    def source(kind, name, **keys):
        rows = [{column: f"{name} {column} {i}" for column in COLUMNS[kind]} for i in range(12)]
        return {"path": str(write_jsonl(tmp_path / f"{name}.jsonl", rows)), **keys}

    return source


def inherited(data, given):
    study = {
        "model": "m",
        "data": data,
        "validation": given,
        "test": given,
        "guard": {"data": given, "tolerance": 1},
    }
    study = with_inherited_templates(load_study(study))
    assert study.validation == study.test == study.guard.data and with_inherited_templates(study) == study
    return study.test[0].model_dump(exclude_defaults=True, exclude={"path", "name"})


@pytest.mark.parametrize(
    ("kind", "own", "expected"),
    [
        ("tickets", {}, TICKETS),
        ("tickets", {"prompt": "{ask}", "system": ""}, TICKETS | {"prompt": "{ask}", "system": ""}),
        ("renamed", {}, {"system": "Be brief.", "prompt": "Ticket: {ask}"}),
        ("plain", {}, {"system": "Be brief."}),
    ],
)
def test_a_given_set_takes_the_keys_that_it_has_the_columns_for(source, kind, own, expected):
    assert inherited(source("tickets", "a", **TICKETS), source(kind, "dev", **own)) == expected


def test_of_several_sources_the_one_with_its_columns_counts(source):
    data = [source("tickets", "a", **TICKETS), source("sums", "b", prompt="Solve: {question}")]
    assert inherited(data, source("tickets", "dev")) == TICKETS
    assert inherited(data, source("sums", "dev")) == {"prompt": "Solve: {question}"}
    assert inherited(data, source("prose", "dev")) == {}


def test_where_two_sources_fit_alike_the_user_is_asked(source):
    data = [source("sums", "a", system="Be brief."), source("sums", "b")]
    with pytest.raises(InputError, match="dev resembles a and b alike, which differ in their system"):
        inherited(data, source("sums", "dev"))
    assert inherited(data, source("sums", "dev", system="")) == {"system": ""}


def test_inspect_shows_a_given_set_as_it_is_scored(source, model_folder, tmp_path, capsys):
    study = {
        "model": str(model_folder),
        "data": source("tickets", "a", **TICKETS),
        "test": source("tickets", "b"),
    }
    assert inspected(study, tmp_path, capsys, "test")[0]["text"].startswith(
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nTicket: b ask 0<|im_end|>"
    )


def to_chat(row):
    return {"prompt": f"Solve: {row['question']}", "completion": row["answer"]}


@pytest.mark.parametrize(
    ("kind", "own", "expected"),
    [
        ("sums", {}, to_chat),
        ("sums", {"transform": ""}, ""),
        ("sums", {"prompt": "{question}?"}, None),
        ("plain", {}, None),
    ],
)
def test_a_given_set_with_the_stored_columns_takes_the_transform(source, kind, own, expected):
    data, given = [source("sums", "a", transform=to_chat), source("prose", "b")], source(kind, "dev", **own)
    guard = {"data": source(kind, "kept"), "tolerance": 1}
    study = with_inherited_templates(load_study({"model": "m", "data": data, "test": given, "guard": guard}))
    assert (study.test[0].transform, study.guard.data[0].transform) == (expected, None)


def test_where_two_sources_differ_in_their_transform_the_user_is_asked(source):
    data = [source("sums", "a", transform=to_chat), source("sums", "b")]
    with pytest.raises(InputError, match="dev resembles a and b alike, which differ in their transform"):
        inherited(data, source("sums", "dev"))


def test_a_given_row_is_kept_out_of_training_behind_a_transform(source, model_folder, tmp_path, capsys):
    (tmp_path / "asking.py").write_text(
        "def ask(row):\n    return row | {'question': 'Q ' + row['question']}\n"
    )
    data = source("sums", "a", transform=f"{tmp_path / 'asking.py'}:ask")
    given = write_jsonl(
        tmp_path / "exam.jsonl", [{"question": f"a question {i}", "answer": "x"} for i in range(6)]
    )
    study = {"model": str(model_folder), "data": data, "test": str(given)}
    assert all("Q a question" in row["text"] for row in inspected(study, tmp_path, capsys, "test"))
    assert {row["row"] for row in inspected(study, tmp_path, capsys, "train")} < set(range(7, 13))
