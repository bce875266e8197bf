"""Finished studies of tiny models. They are shared: copy a folder before changing it."""

import json

import pytest
from tiny import colour_rows, save_tiny_model, write_jsonl

import tunestream
from tunestream.cli import main

READING = {"prompt": "Say: {asked}", "completion": "{said}", "system": "Be brief."}


def own_columns(count, seed=0):
    return [{"asked": row["prompt"], "said": row["completion"]} for row in colour_rows(count, seed)]


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_jsonl(folder / "train.jsonl", own_columns(150))
    write_jsonl(folder / "new.jsonl", own_columns(20, seed=1))
    for name, rows in (("train", colour_rows(120)), ("new", colour_rows(20, seed=1))):
        labelled = [{"text": row["prompt"], "label": row["completion"][6:-1]} for row in rows]
        write_jsonl(folder / f"labels-{name}.jsonl", labelled)
        pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No."} for row in rows]
        write_jsonl(folder / f"pairs-{name}.jsonl", pairs)
    return folder


@pytest.fixture(scope="session")
def trained(project, model_folder):
    def run(name, file="train.jsonl", reading=READING, **keys):
        study = {"model": str(model_folder), "data": {"path": str(project / file), **reading}, "budget": "1x"}
        train = {"length": "1k tokens"} | keys.pop("train", {})
        return tunestream.run(study | {"out": str(project / name), "train": train} | keys, progress=False)

    return run


@pytest.fixture(scope="session")
def good(trained):
    """It answers with "It is", a colour and a full stop."""
    return trained(
        "good", train={"length": "3 epochs", "method": "full", "learning_rate": 0.01, "batch_size": 8}
    )


@pytest.fixture(scope="session")
def weak(trained):
    return trained("weak", budget="3x", search={"learning_rate": [0.003, 0.001, 0.0003]}, policy="grid")


@pytest.fixture(scope="session")
def classifier(trained, project):
    model = str(save_tiny_model(project / "bert", "bert"))
    return trained("classifier", "labels-train.jsonl", {}, model=model, task="classify")


@pytest.fixture(scope="session")
def dpo(trained):
    return trained("dpo", "pairs-train.jsonl", {}, task="dpo", train={"learning_rate": 0.003})


@pytest.fixture
def command(capsys):
    """Runs it, and gives its stdout, parsed if it is JSON, and its stderr."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
        assert found == status, err
        if "--json" not in arguments or status:
            return out, err
        return list(map(json.loads, out.splitlines())) if arguments[0] == "chat" else json.loads(out), err

    return run
