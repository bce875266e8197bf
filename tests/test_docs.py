"""The manual's examples run, with a tiny model standing in for the Hub's."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ruamel.yaml import YAML
from studies import small_study, write_study
from tiny import colour_rows, save_tiny_model, write_jsonl

import tunestream
from tunestream.cli import main
from tunestream.config.load import load_study
from tunestream.config.source import Source
from tunestream.config.study import Study
from tunestream.config.training import Training
from tunestream.search.policies import POLICIES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, *languages):
    found = re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.S)
    return [(language, text) for language, text in found if language in languages]


@pytest.fixture
def support(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": row["prompt"], "answer": row["completion"]} for row in colour_rows(60)]
    write_jsonl(tmp_path / "support.jsonl", rows)


def test_the_example_of_run_saves_a_model(support, model_folder):
    [text] = [text for _, text in blocks("docs/tune.md", "python") if "tunestream.run(" in text]
    exec(text.replace("EleutherAI/pythia-14m", str(model_folder)), {})
    assert Path("runs/from-python/best").is_dir()


def test_the_plain_run_for_users_of_trl_trains_one_trial(support, model_folder):
    [(_, text)] = blocks("docs/migrating.md", "yaml")
    Path("page.yaml").write_text(text.replace("EleutherAI/pythia-14m", str(model_folder)))
    assert main(["run", "page.yaml", "--out", "plain"]) == 0
    assert len(tunestream.load("plain").trials) == 1


@pytest.mark.parametrize("page", ["docs/study-file.md", "docs/tasks.md"])
def test_the_yaml_on_a_page_is_valid(page):
    studies = [YAML(typ="safe", pure=True).load(text) for _, text in blocks(page, "yaml")]
    assert studies and all(load_study({"model": "m", "data": "a.csv"} | study) for study in studies)


def test_every_key_is_in_the_manual():
    page = (ROOT / "docs/study-file.md").read_text()
    keys = {*Study.known_keys(), *Source.known_keys(), *Training.known_keys()} - {"dataset"}
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_the_contributors_policy_runs():
    try:
        exec(next(text for _, text in blocks("CONTRIBUTING.md", "python") if "POLICIES" in text), {})
        result = tunestream.tune(
            lambda _: 1.0, {"x": {"low": 0.0, "high": 1.0}}, steps=1, budget="50x", policy="patient"
        )
    finally:
        POLICIES.pop("patient", None)
    assert len(result.trials) == 6


@pytest.fixture
def extended(tmp_path):
    """Runs a script with a copy of the package that has the contributor's new files and lines."""
    shutil.copytree(Path(tunestream.__file__).parent, tmp_path / "src" / "tunestream")
    steps = [
        (language, text) for language, text in blocks("CONTRIBUTING.md", "python", "diff") if text[0] == "#"
    ]
    assert [language for language, _ in steps] == ["python", "diff"] * 2
    for language, text in steps:
        name, *lines = text.splitlines()
        file = tmp_path / name.removeprefix("# ")
        if language == "diff":
            old, new = (line[1:] for line in lines)
            assert file.read_text().count(old) == 1
        file.write_text(file.read_text().replace(old, new) if language == "diff" else text)

    def run(script, *arguments):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


COMMANDS = """
import sys
from tunestream.cli import main
from tunestream.tasks import all_tasks

assert "price" in [task.name for task in all_tasks()] and "torch" not in sys.modules
for command in sys.argv[1:]:
    assert main(command.split()) == 0
    print("=====")
"""


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_the_contributors_task_and_optimiser_each_take_one_new_file_and_one_line(
    architecture, extended, tmp_path, monkeypatch
):
    rows = [{"text": f"Lot {n}", "features": [n % 3, n % 5], "price": n % 3 - n % 5} for n in range(180)]
    write_jsonl(tmp_path / "new.jsonl", rows[160:])
    write_jsonl(tmp_path / "bare.jsonl", [{key: rows[160][key] for key in ("text", "features")}])
    study = small_study(
        save_tiny_model(tmp_path / "base", architecture),
        tmp_path,
        task="price",
        data=str(write_jsonl(tmp_path / "lots.jsonl", rows[:160])),
        budget="2x",
        train={"optimizer": "rmsprop", "learning_rate": 0.02, "length": "3 epochs"},
    )
    write_study(study | {"out": "out"}, tmp_path / "study.yaml")
    shown, _, scored, compared, *_ = extended(
        COMMANDS,
        "inspect study.yaml --rows 2",
        "run study.yaml",
        "eval out --data new.jsonl --predictions said.jsonl --json",
        "compare out out --json",
        "export out --trial 0",
        "predict out --data bare.jsonl --to bare-said.jsonl",
    ).split("=====")
    said, bare = (
        json.loads((tmp_path / f).read_text().splitlines()[0]) for f in ("said.jsonl", "bare-said.jsonl")
    )
    assert float(bare["prediction"]) == pytest.approx(float(said["answer"]), abs=1e-3)
    assert "a text and features, with a price" in shown and "Lot 1 [1.0, 1.0]" in shown
    result, best = tunestream.load(tmp_path / "out"), tmp_path / "out" / "best"
    assert (result.metric, result.best.params["optimizer"]) == ("rmse", "rmsprop")
    assert result.best.test < result.base.test / 2 and result.gain_over_base["low"] > 0
    assert json.loads(compared)["a"]["value"] == pytest.approx(result.best.test, rel=1e-4)
    card, page = (best / "README.md").read_text(), (result.path / "report.html").read_text()
    assert "predicting a price" in card and "The mean gives" in card and 'id="worst"' in page

    monkeypatch.chdir(best)
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], loaded := {})
    prices = []
    for row in rows[160:]:
        state = loaded["model"](torch.tensor([loaded["tokenizer"].encode(row["text"])]))[0][0, -1]
        inputs = torch.cat([state, torch.tensor(row["features"])])
        prices.append(torch.nn.functional.linear(inputs, **loaded["head"]).item())
    said = [json.loads(line) for line in (tmp_path / "said.jsonl").read_text().splitlines()]
    assert [float(line["answer"]) for line in said] == pytest.approx(prices, abs=1e-3)
    scored, true = json.loads(scored), torch.tensor([row["price"] for row in rows[160:]])
    for key, answers in (("metrics", torch.tensor(prices)), ("base", result.guess)):
        assert scored[key]["rmse"] == pytest.approx((answers - true).square().mean().sqrt().item(), rel=1e-3)


def test_the_demo_reads_both_of_its_sources(model_folder, capsys):
    assert (
        main(
            ["inspect", str(ROOT / "demo/study.yaml"), "--model", str(model_folder), "--json", "--rows", "1"]
        )
        == 0
    )
    assert re.findall(r'"source": ?"(\w+)"', capsys.readouterr().out) == ["docstrings", "reference"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
