"""The interface of release 0.1.0. A later release may add to these lists, and may take nothing from them."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import jsonschema
import openpyxl
import pytest
from released.comparing import missing
from tiny import write_jsonl
from torch.utils.data import IterableDataset

import tunestream
from tunestream.cli import main

FIXTURES = Path(__file__).with_name("0.1.0")

EXPORTS = {
    "tunestream": "InputError Result Trial TunestreamError load run stream tune",
    "tunestream.trainer": "save_best train",
}
SIGNATURES = {
    "run": lambda study, *, progress=True: ...,
    "load": lambda folder: ...,
    "tune": (
        lambda objective, space, *, steps, budget, seed=0, direction="minimize", out=None, workers=1,
        policy="auto", try_first=(), start_from=None, ray=None, files=(), checkpoint_limit=None, trackers=(),
        progress=None: ...
    ),
    "stream": (
        lambda sources, *, tokenizer, max_length=1024, seed=0, epochs=None, pack=False, rank=None,
        world_size=None: ...
    ),
    "Trial.steps": lambda self, /, **state: ...,
    "Trial.record": lambda self, /, **values: ...,
    "Trial.autosave": lambda self, seconds=600: ...,
    "Trial.save_if_due": lambda self: ...,
    "Result.get": lambda self, key, default=None: ...,
    "Result.restore": lambda self, **objects: ...,
    "Result.to_dict": lambda self: ...,
    "Result.to_json": lambda self: ...,
    "Result.to_pandas": lambda self: ...,
    "trainer.train": lambda trial, trainer: ...,
    "trainer.save_best": lambda result, folder: ...,
    "cli.main": lambda arguments=None: ...,
}  # fmt: skip
STREAM_METHODS = {"state_dict": lambda: ..., "load_state_dict": lambda state: ...}
ATTRIBUTES = {
    "trial": "params number seed start stop total_steps",
    "result": "path trials segments",
    "trial result": "number params state curve cause records segments step value",
    "segment": "trial start stop state value cost seconds loop_seconds ended cause records",
}

DATA_FLAGS = "--model --data --validation --test --task --prompt --completion --text --label"
COMMANDS = {
    # The arguments, the flags that take a value, and those that take none.
    "run": ("study.yaml seed=1", f"{DATA_FLAGS} --budget --out --workers --ray", "--dry-run"),
    "inspect": ("study.yaml seed=1", f"{DATA_FLAGS} --budget --out --workers --rows", "--json"),
    "init": ("", f"{DATA_FLAGS} --to", "--force"),
    "status": ("DIR", "", "--json"),
    "report": ("DIR", "--to", ""),
    "export": ("DIR", "--to --optuna --name", "--merge --trust-remote-code"),
    "cache": ("list", "", ""),
    "schema": ("", "", ""),
}

SOURCE = {
    **dict.fromkeys(["path", "name", "system", "conversation", "group"], "a"),
    **dict.fromkeys(["prompt", "completion", "chosen", "rejected", "text", "label"], "{a}"),
    **dict.fromkeys(["generator", "filter", "transform"], "module:function"),
    "weight": 1,
    "load": {"split": "train"},
    "strict": True,
}
TUNABLES = {
    "learning_rate": 1e-3,
    "batch_size": 2,
    "weight_decay": 0.1,
    "warmup": 0.1,
    "schedule": "linear",
    "max_grad_norm": 1.0,
    "lora_rank": 2,
    "lora_alpha": 4,
    "lora_dropout": 0.1,
    "beta": 0.1,
    "mixture": {"a": 1},
}
STUDY = {
    "model": "a",
    "revision": "a",
    "trust_remote_code": False,
    "chat_template": "a",
    "device": "cpu",
    "task": "sft",
    "data": [SOURCE, "a.jsonl"],
    "validation": SOURCE,
    "test": SOURCE,
    "train": TUNABLES
    | {"method": "lora", "length": "2 epochs", "max_length": 64, "lora_targets": ["a"], "dtype": "auto"},
    "search": {key: [value] for key, value in TUNABLES.items()} | {"mixture": True},
    "metric": {"name": "module:function", "pattern": "a", "max_new_tokens": 8, "direction": "minimize"},
    "guard": {"data": SOURCE, "tolerance": 0.1},
    "budget": "2x",
    "final_length": "2k tokens",
    "confirm": 1,
    "policy": "auto",
    "try": [TUNABLES],
    "start_from": "a",
    "seed": 1,
    "out": "a",
    "workers": 1,
    "ray": "local",
    "checkpoint_limit": "20GB",
    "trackers": ["tensorboard", "mlflow", "wandb"],
}
CHOICES = {
    "task": "sft dpo classify",
    "metric": "loss perplexity token_accuracy exact_match preference_accuracy accuracy macro_f1",
    "metric.direction": "minimize maximize",
    "train.method": "lora qlora full",
    "train.dtype": "auto float32 bfloat16",
    "train.schedule": "linear cosine constant",
}
POLICIES = ["auto", "random", "grid", "asha"]

ROW = {"prompt": "Kůň?", "completion": "Ano."}
LOAD_OPTIONS = [
    # The source's path, its options, and its files. Each source holds just ROW.
    (
        "a.csv",
        {"sep": ":", "encoding": "cp1250"},
        {"a.csv": "prompt:completion\nKůň?:Ano.\n".encode("cp1250")},
    ),
    ("a.csv", {"sep": ":", "header": 1}, {"a.csv": "a:b\nprompt:completion\nKůň?:Ano.\n"}),
    ("a.csv", {"header": False, "column_names": list(ROW)}, {"a.csv": "Kůň?,Ano.\n"}),
    ("a.json", {"field": "a.b"}, {"a.json": json.dumps({"rows": [{"text": "No."}], "a": {"b": [ROW]}})}),
    ("a", {"split": "test"}, {"a/train.jsonl": '{"text": "No."}\n', "a/test.jsonl": json.dumps(ROW)}),
    ("json", {"data_files": "a.jsonl"}, {"a.jsonl": json.dumps(ROW), "b.jsonl": '{"text": "No."}\n'}),
    ("json", {"data_dir": "a"}, {"a/a.jsonl": json.dumps(ROW), "b.jsonl": '{"text": "No."}\n'}),
    ("a.jsonl", {"streaming": True, "token": False, "storage_options": {}}, {"a.jsonl": json.dumps(ROW)}),
]


def keys(names, **nested):
    return dict.fromkeys(names.split(), ...) | nested


RANGE, INTERVAL = keys("low high log prior"), keys("value low high")
TRIAL_KEYS = "number state curve cause"
RESULT_KEYS = (
    "format status metric direction tokens train_seconds wait_seconds eval_seconds seconds budget steps "
    "steps_spent"
)
TUNE_FINALIST = keys("trial value validation test", params=keys("x kind"))
TUNE_RESULT = keys(
    f"{RESULT_KEYS} gain",
    base=keys("validation test"),
    default=TUNE_FINALIST,
    best=TUNE_FINALIST,
    space={"x": RANGE, "kind": keys("choices ordered prior")},
    trials=[keys(TRIAL_KEYS, params=keys("x kind"), records=keys("accuracy"))],
)
BY_SOURCE = keys("colours sums")
PARAMS = keys(
    "learning_rate batch_size weight_decay warmup schedule max_grad_norm lora_rank lora_alpha lora_dropout",
    mixture=BY_SOURCE,
)
SCORES = keys("validation test", validation_by_source=BY_SOURCE, test_by_source=BY_SOURCE)
RUN_FINALIST = keys("trial value", params=PARAMS, **SCORES)
RUN_RESULT = keys(
    f"{RESULT_KEYS} task startup_seconds verdict_seconds data_wait_share repeat_tokens "
    "outcome verdict advice",
    base=SCORES,
    default=RUN_FINALIST,
    best=RUN_FINALIST,
    gain=INTERVAL,
    gain_over_base=INTERVAL,
    space=PARAMS
    | {
        "learning_rate": RANGE,
        "batch_size": keys("choices ordered prior"),
        "mixture": keys("mixture also", prior=BY_SOURCE),
    },
    study=keys(
        "model device budget final_length confirm out",
        data=[keys("path name")],
        train=keys("length"),
        guard=keys("tolerance", data=[keys("path name")]),
    ),
    setup=keys(
        "model revision method device dtype packed micro_batch_tokens checkpointing length epoch_tokens "
        "max_length labels validation_examples test_examples"
    ),
    sources=[
        keys(
            "name role format shape rows examples tokens exact sized skipped remarks share passes",
            splits=keys("train validation test"),
        )
    ],
    versions=keys("tunestream torch transformers peft datasets"),
    samples=[keys("source prompt reference base default best")],
    guard=keys("tolerance base default best"),
    final=keys("length default best"),
    confirm=keys("split", runs=[keys("seed best default gain")], gain=INTERVAL),
    importances=keys("learning_rate mixture"),
    mixture=dict.fromkeys(BY_SOURCE, keys("effect low high verdict")),
    trials=[keys(TRIAL_KEYS, params=PARAMS, records=keys("tokens train_seconds eval_seconds guard"))],
)


def broken_calls(released, function):
    """How a call that suits `released` could fail, or mean something else, with `function`."""
    then, now = (list(inspect.signature(f).parameters.values()) for f in (released, function))
    always_given = {p.name for p in then if p.default is p.empty}

    def described(parameter, position):
        if parameter.kind is parameter.VAR_KEYWORD:
            return "**"
        place = None if parameter.kind is parameter.KEYWORD_ONLY else position
        # Every released call gives a parameter that was required, so none can see a default that it gains.
        default = parameter.empty if parameter.name in always_given else parameter.default
        return parameter.name, parameter.kind.name, place, default

    old, new = ([described(p, index) for index, p in enumerate(side)] for side in (then, now))
    required = [
        p.name for p in now if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    ]
    return [p for p in old if p not in new] + [
        name for name in required if name not in {p.name for p in then}
    ]


def first_items(value):
    """Each list cut to its first item, which stands for the others."""
    if isinstance(value, dict):
        return {key: first_items(item) for key, item in value.items()}
    return [first_items(item) for item in value[:1]] if isinstance(value, list) else value


def changed(values, place, value):
    key, _, rest = place.partition(".")
    return values | {key: changed(values[key], rest, value) if rest else value}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    trials = []

    def objective(trial):
        trials.append(trial)
        trial.record(accuracy=1.0)
        return trial.params["x"] / sum(1 for _ in trial.steps())

    space = {"x": {"low": 0.0, "high": 1.0, "prior": 0.5}, "kind": {"choices": ["a", "b"], "prior": "a"}}
    result = tunestream.tune(objective, space, steps=4, budget="2x", out=tmp_path_factory.mktemp("tune"))
    return result, trials[0]


@pytest.fixture
def schema(capsys):
    assert main(["schema"]) == 0
    printed = json.loads(capsys.readouterr().out)
    return jsonschema.validators.validator_for(printed)(printed)


@pytest.mark.parametrize("module", EXPORTS)
def test_exported_names(module):
    imported, names = import_module(module), EXPORTS[module].split()
    assert set(names) <= set(imported.__all__) and all(callable(getattr(imported, name)) for name in names)


def test_errors_keep_their_bases():
    assert {tunestream.TunestreamError, ValueError, Exception} <= set(tunestream.InputError.__mro__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_parameters(name):
    import_module("tunestream.trainer")
    function = tunestream
    for part in name.split("."):
        function = getattr(function, part)
    assert broken_calls(SIGNATURES[name], function) == []


def test_a_stream_and_its_items(tokenizer):
    data = tunestream.stream(FIXTURES / "sums.jsonl", tokenizer=tokenizer, epochs=1)
    assert isinstance(data, IterableDataset)
    for name, released in STREAM_METHODS.items():
        assert broken_calls(released, getattr(data, name)) == []
    assert next(iter(data)).keys() >= {"input_ids", "labels", "position_ids", "source"}


def test_attributes(tuned):
    result, trial = tuned
    objects = {
        "trial": trial,
        "result": result,
        "trial result": result.trials[0],
        "segment": result.segments[0],
    }
    assert isinstance(trial, tunestream.Trial) and isinstance(result, tunestream.Result)
    wanted = [(kind, name) for kind, names in ATTRIBUTES.items() for name in names.split()]
    assert [(kind, name) for kind, name in wanted if not hasattr(objects[kind], name)] == []
    assert result["best"]["params"] == result.best.params == result.get("best").params
    assert result["trials"][0]["state"] == "finished" and result.get("no such key", 1) == 1
    columns = {"number", "state", "step", "value", "seconds", "cause", "x", "kind", "accuracy"}
    assert columns <= set(result.to_pandas().columns)


def test_the_keys_of_a_result_of_tune(tuned):
    result, _ = tuned
    written = json.loads((result.path / "result.json").read_text())
    assert missing(TUNE_RESULT, first_items(written)) == []
    assert [key for key in TUNE_RESULT if not hasattr(result, key)] == []


def test_the_keys_and_files_of_a_result_of_run(tmp_path):
    study = {
        "model": str(FIXTURES / "decoder"),
        "device": "cpu",
        "data": [str(FIXTURES / "colours.jsonl"), str(FIXTURES / "sums.jsonl")],
        "train": {"length": "300 tokens"},
        "search": {"learning_rate": {"low": 1e-4, "high": 1e-2, "log": True}, "batch_size": [1, 2]},
        "guard": {"data": str(FIXTURES / "notes.jsonl"), "tolerance": 9},
        "final_length": "400 tokens",
        "confirm": 1,
        # Enough full runs for importances and the effect of each source.
        "policy": "random",
        "budget": "16x",
        "out": str(tmp_path / "out"),
    }
    result = tunestream.run(study, progress=False)
    assert missing(RUN_RESULT, first_items(json.loads((result.path / "result.json").read_text()))) == []
    assert [key for key in RUN_RESULT if not hasattr(result, key)] == []
    files = "study.db report.html best/study.yaml best/README.md best/adapter_config.json best/tokenizer.json"
    assert [name for name in files.split() if not (result.path / name).exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_flags(command, capsys):
    """The line is parsed before the help is shown, and nothing runs."""
    arguments, valued, switches = (names.split() for names in COMMANDS[command])
    line = [command, *arguments, *(f"{flag}=1" for flag in valued)]
    for words in [[*line, switch, "--help"] for switch in switches] + [[*line, "-h"]]:
        assert main(words) == 0 and "Usage" in capsys.readouterr().out
    assert main([*line, "--no-such-flag", "--help"]) == 2


def test_the_programs_own_flags(capsys):
    assert main(["--version"]) == 0 and capsys.readouterr().out == f"tunestream {tunestream.__version__}\n"
    assert main(["--help"]) == 0
    shown = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert "--install-completion" in shown and "--show-completion" in shown


def test_a_study_file_is_overridden_by_flags_and_dotted_keys(capsys):
    line = ["inspect", str(FIXTURES / "mixture.yaml"), "data.0.name=renamed", "--json", "--rows", "1"]
    assert main([*line, "--data", str(FIXTURES / "sums.jsonl")]) == 0
    examples = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {example["source"] for example in examples} == {"renamed"}
    assert examples[0].keys() >= {"source", "split", "input_ids", "labels"}


def test_the_schema_takes_every_key(schema):
    assert [error.message for error in schema.iter_errors(STUDY)] == []
    # It would also take a key that is gone, if it took unknown ones.
    for section in ("", "train.", "search.", "metric.", "guard.", "guard.data.", "validation.", "test."):
        assert not schema.is_valid(changed(STUDY, f"{section}no_such_key", 1)), section


@pytest.mark.parametrize("place", CHOICES)
def test_the_schema_takes_every_choice(schema, place):
    assert [
        value for value in CHOICES[place].split() if not schema.is_valid(changed(STUDY, place, value))
    ] == []


@pytest.mark.parametrize("policy", POLICIES)
def test_policies(policy):
    result = tunestream.tune(
        lambda trial: trial.params["x"], {"x": [2, 1]}, steps=1, budget="4x", policy=policy
    )
    assert result.best.params == {"x": 1}


def streamed(path, load, tokenizer):
    items = tunestream.stream({"path": path, "load": load}, tokenizer=tokenizer, epochs=1)
    return [item["input_ids"].tolist() for item in items]


@pytest.mark.parametrize(("path", "load", "files"), LOAD_OPTIONS, ids=["-".join(c[1]) for c in LOAD_OPTIONS])
def test_load_options(path, load, files, tokenizer, tmp_path, monkeypatch):
    plain = streamed(write_jsonl(tmp_path / "plain.jsonl", [ROW]), {}, tokenizer)
    for name, content in files.items():
        (file := tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    monkeypatch.chdir(tmp_path / "work")
    assert streamed(path, load, tokenizer) == plain


def test_the_sheet_option(tokenizer, tmp_path):
    book = openpyxl.Workbook()
    for sheet, row in ((book.active, ["No?", "No."]), (book.create_sheet("second"), list(ROW.values()))):
        sheet.append(list(ROW))
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    plain = streamed(write_jsonl(tmp_path / "plain.jsonl", [ROW]), {}, tokenizer)
    assert streamed(tmp_path / "a.xlsx", {"sheet": "second"}, tokenizer) == plain


def test_the_caches_variables_and_commands(tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TUNESTREAM_CACHE", str(tmp_path / "named"))
    monkeypatch.setenv("TUNESTREAM_CACHE_LIMIT", "7GB")
    streamed(FIXTURES / "sums.jsonl", {}, tokenizer)
    assert main(["cache"]) == 0
    listed = capsys.readouterr().out
    assert str(tmp_path / "named") in listed and "sums" in listed and re.search(r"\b7(\.0+)? ?GB", listed)
    assert main(["cache", "clear"]) == main(["cache", "list"]) == 0
    assert "sums" not in capsys.readouterr().out
    monkeypatch.delenv("TUNESTREAM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert main(["cache"]) == 0 and str(tmp_path / "home" / "tunestream") in capsys.readouterr().out


def test_rank_and_world_size_come_from_the_launchers_variables(tokenizer, monkeypatch):
    whole, parts = streamed(FIXTURES / "sums.jsonl", {}, tokenizer), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        parts += streamed(FIXTURES / "sums.jsonl", {}, tokenizer)
    assert sorted(parts) == sorted(whole)
