"""A whole study on signed URLs leaves their credentials in no file and on no terminal."""

import json
from pathlib import Path

import pytest
from released.imitation import as_early_format_1
from servers import WebServer, running
from tiny import colour_rows

import tunestream
from tunestream.cli import main
from tunestream.config import load, source

FLAGS = ["--out", "out", "device=cpu", "train.length=500 tokens"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["my rows.jsonl", "it's.jsonl", "test.jsonl"]
    files = {
        name: "".join(f"{json.dumps(row)}\n" for row in colour_rows(60, seed)).encode() + b"{bad\n"
        for seed, name in enumerate(names)
    }
    with running(WebServer(files)) as server:
        yield server


def test_a_study_keeps_and_shows_no_credentials(server, model_folder, cache_folder, capfd):
    def sources(secret, test="test.jsonl"):
        signed_in = server.url.replace("//", f"//{secret}:{secret} {secret}@")
        return [
            *("--model", str(model_folder), "--data", f"{signed_in}/my rows.jsonl?sig={secret}"),
            *(
                "--data",
                f"{server.url}/it's.jsonl?a='{secret}' {secret}",
                "--test",
                f"{server.url}/{test}?{secret}",
            ),
        ]

    assert main(["run", *sources("hush"), *FLAGS, "--budget", "1x"]) == 0
    assert any(path.endswith("/test.jsonl?hush") for _, path in server.requests)
    assert main(["run", *sources("hush-again"), *FLAGS, "--budget", "2x"]) == 0
    assert main(["run", *sources("hush", "my rows.jsonl"), *FLAGS]) == 2
    for command in (["inspect", *sources("hush")], ["init", *sources("hush")], ["status", "out"], ["cache"]):
        assert main(command) == 0
    url = f"{server.url}/test.jsonl?hush"
    for misuse in ([url], [url, url], ["--model", "a", f"data.path=['{url}']"]):
        assert main(["run", *misuse]) == 2
    assert main(["run", "--model", url, "--data", url]) == 2
    said = "".join(capfd.readouterr())
    assert f"to {server.url}/my rows.jsonl." in said and "start_from=out" in said and "hush" not in said
    paths = [*Path().rglob("*"), *cache_folder.rglob("*")]
    assert {"README.md", "study.yaml", "report.html", "result.json", "study.db"} <= {p.name for p in paths}
    assert not [p for p in paths if "hush" in p.name or (p.is_file() and b"hush" in p.read_bytes())]


def test_a_study_that_has_a_query_in_a_name_goes_on(server, model_folder, monkeypatch):
    command = ["run", "--model", str(model_folder), "--data", f"{server.url}/test.jsonl?download", *FLAGS]
    with as_early_format_1("out") as as_released:
        for module in (load, source):
            as_released.setattr(module, "redact", str)
        assert main([*command, "--budget", "1x"]) == 0
    for budget in ("2x", "3x"):
        assert main([*command, "--budget", budget]) == 0
    assert [use["name"] for use in tunestream.load("out").to_dict()["sources"]] == ["test.jsonl?download"]


def test_a_url_as_the_folder_and_a_repeated_key_are_refused_without_their_secrets(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("twice.yaml").write_text("model: m\ndata: {path: a/b, load: {token: hush, token: hush2}}\n")
    assert main(["run", "--model", "m", "--data", "a/b", "--out", "s3://me:hush@bucket/study"]) == 2
    assert main(["run", "twice.yaml"]) == 2
    said = capsys.readouterr().err
    assert "s3://bucket/study is a URL" in said and 'duplicate key "token"' in said and "hush" not in said
    assert [path.name for path in Path().iterdir()] == ["twice.yaml"]
