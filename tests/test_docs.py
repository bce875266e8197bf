"""The manual's examples run, with a tiny model standing in for the Hub's."""

import re
import shlex
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from tiny import colour_rows, write_jsonl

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


@pytest.mark.parametrize(
    ("page", "left"),
    [
        (
            "docs/first-study.md",
            ["runs/support/report.html", "support-model/model.safetensors", "runs/plain/best"],
        ),
        ("docs/python.md", ["runs/from-python/best"]),
        ("docs/migrating.md", ["runs"]),
    ],
)
def test_a_page_can_be_followed_from_top_to_bottom(page, left, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": row["prompt"], "answer": row["completion"]} for row in colour_rows(60)]
    write_jsonl(tmp_path / "support.jsonl", rows)
    for language, text in blocks(page, "sh", "python", "yaml"):
        text = text.replace("EleutherAI/pythia-14m", str(model_folder))
        if language == "python":
            exec(text, {})
        elif language == "yaml":
            Path("page.yaml").write_text(text)
            assert main(["run", "page.yaml"]) == 0
        else:
            assert all(main(shlex.split(line)[1:]) == 0 for line in text.splitlines())
    assert all(Path(path).exists() for path in left)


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
        exec(blocks("CONTRIBUTING.md", "python")[0][1], {})
        result = tunestream.tune(
            lambda _: 1.0, {"x": {"low": 0.0, "high": 1.0}}, steps=1, budget="50x", policy="patient"
        )
    finally:
        POLICIES.pop("patient", None)
    assert len(result.trials) == 6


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
