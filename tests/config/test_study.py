"""Study files, flags and overrides."""

import json
import pickle

import jsonschema
import pytest

from tunestream.cli import main
from tunestream.cli.arguments import study_from
from tunestream.config.functions import load_function
from tunestream.config.load import load_study, plain_values, to_yaml
from tunestream.config.source import parse_sources
from tunestream.config.study import Study
from tunestream.config.units import Budget, Length, parse_bytes
from tunestream.errors import InputError

LEAST = {"model": "m/odel", "data": "a.jsonl"}
STUDY = """
model: org/model
data:
  - path: support/*.jsonl
    weight: 3
    filter: steps:keep
  - path: openai/gsm8k
    name: maths
    load: {name: main, split: train}
    prompt: "{question}"
    completion: "{answer}"
validation: dev.jsonl
train:
  length: 2 epochs
  weight_decay: 1e-5
search:
  learning_rate: {low: 1e-5, high: 3e-3, log: true, prior: 3e-4}
  mixture: true
metric: loss
try: [{learning_rate: 1e-4}]
budget: 30m
out: runs/support
"""


@pytest.fixture
def file(tmp_path):
    (folder := tmp_path / "project [1]").mkdir()
    (folder / "steps.py").write_text("def keep(row):\n    return 1\n")
    (folder / "study.yaml").write_text(STUDY)
    return folder / "study.yaml"


def test_paths_are_relative_to_the_study_file_and_hub_ids_stay_as_they_are(file):
    study = load_study(file)
    assert study.data[0].path == f"{file.parent.parent}/project [[]1]/support/*.jsonl"
    assert (study.data[1].path, study.model) == ("openai/gsm8k", "org/model")
    assert (study.validation[0].path, study.out) == (
        f"{file.parent}/dev.jsonl",
        f"{file.parent}/runs/support",
    )
    assert load_function(study.data[0].filter)({}) == 1


def test_1e_5_is_a_number(file):
    study = load_study(file)
    assert study.train.weight_decay == study.search["learning_rate"]["low"] == 1e-5


def test_overrides_beat_flags_which_beat_the_file(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = [
        str(file),
        "budget=2x",
        "train.length=50k tokens",
        "data.1.weight=2",
        "search.learning_rate.high=1",
    ]
    study = study_from(settings, budget="5x", out="here", model=None, data=[])
    assert (study.budget, study.train.length) == (Budget(2, "runs"), Length(50_000, "tokens"))
    assert (study.out, study.model) == (str(tmp_path / "here"), "org/model")
    assert [source.weight for source in study.data] == [3, 2]
    assert study.search["learning_rate"] == {"low": 1e-5, "high": 1, "log": True, "prior": 3e-4}


def test_template_flags_apply_to_every_source_on_the_command_line(file):
    study = study_from([str(file), "revision=1234567"], data=["a.csv", "b.csv"], test=["t.csv"], prompt="{q}")
    assert [source.prompt for source in (*study.data, *study.test, *study.validation)] == ["{q}"] * 3 + [None]
    assert study.revision == "1234567"
    assert study_from(["data.prompt={q}: {x}"], model="m", data=["a.csv"]).data[0].prompt == "{q}: {x}"


def test_a_written_study_reads_back_the_same_from_anywhere(file, tmp_path):
    study = load_study(file)
    (copy := tmp_path / "copy.yaml").write_text(to_yaml(plain_values(study)))
    assert load_study(copy) == study == pickle.loads(pickle.dumps(study))


def test_a_written_study_holds_no_credentials():
    source = {"path": "https://me:hunter2@example.org/a.jsonl?sig=hunter2", "load": {"token": "hunter2"}}
    written = to_yaml(plain_values(load_study(LEAST | {"data": source})))
    assert "hunter2" not in written and "https://example.org/a.jsonl" in written


def test_an_edited_function_is_loaded_again(file):
    reference = load_study(file).data[0].filter
    load_function(reference)
    (file.parent / "steps.py").write_text("def keep(row):\n    return 2\n")
    assert load_function(reference)({}) == 2


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["x/support.jsonl.gz", "logs/*.csv", "openai/gsm8k"], ["support", "logs", "gsm8k"]),
        (["gsm8k/train.jsonl", "bank/train.csv"], ["gsm8k/train", "bank/train"]),
        (["x/a.jsonl", "x/a.csv"], ["a.jsonl", "a.csv"]),
        (["a.csv", "a.csv"], ["a-1", "a-2"]),
    ],
)
def test_sources_get_short_names_of_their_own(paths, names):
    assert [source.name for source in parse_sources(paths)] == names


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (Budget.parse, "2.5x", Budget(2.5, "runs")),
        (Budget.parse, "90s", Budget(90, "seconds")),
        (Budget.parse, "30m", Budget(1800, "seconds")),
        (Budget.parse, "2 hours", Budget(7200, "seconds")),
        (Budget.parse, "50M tokens", Budget(50e6, "tokens")),
        (Length.parse, "1 epoch", Length(1, "epochs")),
        (Length.parse, "0.5 epochs", Length(0.5, "epochs")),
        (Length.parse, "1,500 tokens", Length(1500, "tokens")),
        (Length.parse, "1.5k tokens", Length(1500, "tokens")),
        (parse_bytes, "1.5GB", 1_500_000_000),
        (parse_bytes, "2 MiB", 2**21),
    ],
)
def test_units(parse, text, expected):
    assert parse(text) == parse(str(expected)) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"budgte": "1x"}, 'Did you mean "budget"'),
        ({"learning_rate": 1}, 'Did you mean "train.learning_rate"'),
        ({"train": {"lenght": 1}}, 'train: unknown key "lenght". Did you mean "length"'),
        ({"data": {"path": "a", "wieght": 1}}, r'data\[0\]: .* Did you mean "weight"'),
        ({"data": {"weight": 1}}, '"path" or "generator"'),
        ({"search": {"lora_rnk": [1]}}, 'Did you mean "lora_rank"'),
        ({"train": {"batch_size": 2.5}}, "train.batch_size: got 2.5"),
        ({"train": {"batch_size": True}}, "train.batch_size: got true"),
        ({"train": {"learning_rate": float("nan")}}, "train.learning_rate: got nan"),
        ({"train": {"method": "dora"}}, "'lora', 'qlora' or 'full'"),
        *(({"budget": text}, "is no budget") for text in (10, "0x", "-1x", "50M", "1e999x")),
        ({"metric": {"name": "loss", "pattern": "x"}}, "generates no answers"),
        ({"device": "gpu"}, "auto, cpu, cuda"),
    ],
)
def test_a_fault_is_named_with_its_fix(keys, message):
    with pytest.raises(InputError, match=message) as caught:
        load_study(LEAST | keys)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_schema_accepts_what_a_study_file_may_hold_and_no_unknown_key(capsys):
    from ruamel.yaml import YAML

    assert main(["schema"]) == 0
    schema, values = json.loads(capsys.readouterr().out), YAML(typ="safe", pure=True).load(STUDY)
    assert list(schema["properties"]) == Study.known_keys()
    jsonschema.validate(values, schema)
    for wrong in (
        {"budgte": "1x"},
        {"train": {"method": "dora"}},
        {"search": {"rank": [1]}},
        {"data": [{"pth": "a"}]},
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(values | wrong, schema)


def test_credentials_under_load_and_in_a_ray_address_are_not_written():
    load = {"data_files": ["https://me:hunter2@example.org/a?sig=hunter2"], "use_auth_token": "hunter2"}
    study = load_study(
        LEAST | {"data": {"path": "json", "load": load}, "ray": "ray://me:hunter2@example.org"}
    )
    assert "hunter2" not in to_yaml(plain_values(study))


def test_functions_are_found_in_a_package_beside_the_study_file(tmp_path):
    (package := tmp_path / "ferry_steps").mkdir()
    (package / "__init__.py").write_text("def top(row):\n    return 1\n")
    (package / "clean.py").write_text("from . import top\n\ndef keep(row):\n    return top(row) + 1\n")
    (tmp_path / "s.yaml").write_text(
        "model: m\ndata: {path: a.csv, filter: 'ferry_steps.clean:keep', transform: 'ferry_steps:top'}"
    )
    source = load_study(tmp_path / "s.yaml").data[0]
    assert (load_function(source.filter)({}), load_function(source.transform)({})) == (2, 1)


def test_data_files_and_parent_paths_follow_a_linked_study_folder(tmp_path):
    (real := tmp_path / "project" / "studies").mkdir(parents=True)
    (real / "a.jsonl").touch()
    (real / "s.yaml").write_text("model: m\ndata: [../b.jsonl, {path: json, load: {data_files: a.jsonl}}]")
    (tmp_path / "link").symlink_to(real)
    first, second = load_study(tmp_path / "link" / "s.yaml").data
    assert (first.path, second.load["data_files"]) == (str(real.parent / "b.jsonl"), str(real / "a.jsonl"))
