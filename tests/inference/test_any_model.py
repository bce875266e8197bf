"""`eval` and `compare` with a model that is no study's, and `json_fields` in a study and in `eval`."""

import json

import pytest
from tiny import COLOURS, write_jsonl


def test_an_export_scores_as_its_study_does(good, classifier, weak, project, tmp_path, command):
    for study, file, flags in (
        (good, "new", ["--prompt", "{asked}", "--completion", "{said}"]),
        (classifier, "labels-new", []),
    ):
        folder, data = tmp_path / file, ["--data", project / f"{file}.jsonl", "--json"]
        command("export", study.path, "--to", folder)
        ours, theirs = command("eval", folder, *data, *flags)[0], command("eval", study.path, *data)[0]
        assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-4) and ours["base"] is None
    found, _ = command("compare", folder, classifier.path, "--json")
    assert found["a"]["metrics"] == pytest.approx(classifier.best.metrics, rel=1e-3)


def test_a_model_is_compared_on_the_studys_test_rows_with_its_templates(weak, dpo, model_folder, command):
    for study in (weak, dpo):
        found, _ = command("compare", model_folder, study.path, "--json")
        assert found["on"] == "test" and found["metric"] == study.metric and not found["warnings"]
        assert [found[side]["value"] for side in "ab"] == pytest.approx(
            [study.base.test, study.best.test], 1e-3
        )


def test_a_hub_id_is_a_model(weak, model_folder, project, tmp_path, monkeypatch, command):
    repository = tmp_path / "models--someone--tiny"
    (repository / "snapshots").mkdir(parents=True), (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit := "0" * 40)
    (repository / "snapshots" / commit).symlink_to(model_folder)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    data = ["--data", project / "pairs-new.jsonl"]
    assert "The two are equal in loss" in command("compare", "someone/tiny", model_folder, *data)[0]
    assert "is no study's folder" in command("eval", "someone/other", *data, status=2)[1]
    assert "--data" in command("compare", "someone/tiny", model_folder, status=2)[1]


def test_a_model_with_no_head_for_the_labels_is_refused(classifier, project, command):
    _, err = command("eval", project / "bert", "--data", project / "labels-new.jsonl", status=2)
    assert "has no head for text classification" in err


def test_fields_are_scored_in_the_report_and_in_eval(trained, project, command):
    def rows(seed, count):
        things = [(n, thing) for n in range(count) for thing in COLOURS]
        return [
            {"prompt": f"{thing} {seed}-{n}", "completion": json.dumps({"<a>": 1, "n": seed})}
            for n, thing in things
        ]

    write_jsonl(project / "fields.jsonl", rows(1, 12))
    train = {"length": "5 epochs", "method": "full", "learning_rate": 0.01, "batch_size": 4}
    study = trained("fields", "fields.jsonl", {}, metric="json_fields", train=train)
    assert study.best.test == 1 and study.fields == {"<a>": 1, "n": 1}
    assert "Scores by field" in (page := (study.path / "report.html").read_text()) and "<a>" not in page
    data = ["--data", write_jsonl(project / "fields-new.jsonl", rows(2, 1))]
    found, _ = command("eval", study.path, *data, "--json")
    assert found["metrics"]["json_fields"] == 0.5 and found["fields"] == {"n": 0, "<a>": 1}
    assert command("eval", study.path, *data)[0].split("field ")[1].split()[2:8] == [
        "n",
        "0%",
        "0%",
        "<a>",
        "0%",
        "100%",
    ]
