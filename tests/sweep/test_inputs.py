"""What reaches the command, and what a study remembers of it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import tunestream
from tunestream.cli import main
from tunestream.credentials import hide, hide_words

X = ["--x", "{x}"]
ECHO = "note(json.dumps([os.environ.get('V'), *sys.argv[1:]]))\nprint('loss=1')"


def given():
    return [json.loads(line) for line in Path("notes").read_text().splitlines()]


@pytest.mark.parametrize(
    ("entry", "variable", "arguments"),
    [
        ("[True]", "True", ["True", "--a", "True", "--b=True", "c=True"]),
        ("FALSE", "FALSE", ["FALSE", "--a", "FALSE", "--b=FALSE", "c=FALSE"]),
        ("true", "true", ["true", "--a", "true", "--b=true", "c=true"]),
        ("null", None, ["null", "c=null"]),
        ("['null']", "null", ["null", "--a", "null", "--b=null", "c=null"]),
        ("[[8, 9]]", "[8, 9]", ["8", "9", "--a", "8", "9", "--b=[8, 9]", "c=[8, 9]"]),
    ],
)
def test_values_reach_the_command_as_they_were_meant(script, sweep, entry, variable, arguments):
    sweep("", ["V={v}", *script(ECHO), "{v}", "--a", "{v}", "--b={v}", "c={v}"], [f"v={entry}"])
    assert given() == [[variable, *arguments]]


def test_a_sweep_file_keeps_its_words_and_a_copied_configuration_its_types(script):
    script(
        "note(json.dumps([os.environ['V'], sys.argv[2:], json.load(open(sys.argv[1]))['b']]))\n"
        "print('loss=1')"
    )
    Path("c.json").write_text('{"b": 0}')
    Path("sweep.yaml").write_text(f"""
        command: [{sys.executable}, train.py, c.json, True, 3.10, {{a}}]
        env: {{V: False}}
        search: {{a: {{choices: [1, 1.0, True]}}, b: True}}
        metric: loss
    """)
    assert main(["sweep", "sweep.yaml"]) == 0
    assert sorted(given()) == [["False", ["True", "3.10", a], True] for a in ("1", "1.0", "True")]


@pytest.mark.parametrize("file", ["train.py", "parts/model.py", "parts/layer.py", "setup.yaml", "rows.csv"])
def test_trials_from_before_an_edit_do_not_compete(script, sweep, capsys, file):
    Path("parts").mkdir()
    for name in ("parts/layer.py", "setup.yaml", "rows.csv", "plot.py"):
        Path(name).write_text("# one\n")
    Path("parts/model.py").write_text("from . import layer\n")
    command = [*script("import parts.model\nprint('loss:', x)"), *X, "--c", "setup.yaml", "--d=rows.csv"]
    sweep("--budget 1x", command)
    Path(file).write_text((text := Path(file).read_text()) + "\n# two\n")
    sweep("--budget 2x", command, status=2)
    assert f"{file} has changed" in capsys.readouterr().err
    Path(file).write_text(text)
    Path("plot.py").write_text("# two\n")
    assert len(sweep("--budget 2x", command).trials) == 2


@pytest.mark.parametrize(("file", "run"), [("train.py", 1), ("setup.yaml", 2)])
def test_an_edit_during_the_sweep_stops_it(script, sweep, capsys, file, run):
    Path("setup.yaml").touch()
    body = f"note(x)\nif len(open('notes').readlines()) == {run}: open('{file}', 'a').write('#')"
    body += "\nprint('loss=1')"
    command = [*script(body), *X, "--c", "setup.yaml"]
    for message in ("changed during the sweep", "has changed"):
        sweep("--budget 4x", command, status=2)
        assert f"{file} {message}" in capsys.readouterr().err and len(given()) == run


def test_files_that_the_command_writes_are_no_edit(script, sweep):
    body = "for name in sys.argv[4::2]: open(name, 'a').write(str(x))\nprint('loss:', x)"
    command = [*script(body), *X, "--a", "old.yaml", "--b", "new.log", "--export", "model.py"]
    Path("old.yaml").touch(), Path("model.py").touch()
    for budget in (2, 2, 3):
        assert len(sweep(f"--budget {budget}x", command).trials) == budget
        subprocess.run(["sh", "study/repeat.sh"], check=True, capture_output=True)


def test_a_released_sweep_extends_with_the_values_that_it_had(script, tmp_path, capsys):
    released = Path(__file__).parents[1] / "released" / "f06032d"
    shutil.copytree(released / "sweep", "sweep")
    for name in ("sweep.yaml", "train.py"):
        shutil.copy(released / name, name)
    assert main(["sweep", "sweep.yaml", "--budget", "6x"]) == 0
    trials = tunestream.load("sweep").trials
    nulls = [trial.number for trial in trials[8:] if trial.params["clip"] is None]
    assert nulls and all("--clip=null" in Path(f"sweep/trials/{n}/output.log").read_text() for n in nulls)
    Path("train.py").write_text("print('val_loss: 0')")
    assert main(["sweep", "sweep.yaml", "--budget", "7x"]) == 2
    assert "train.py has changed" in capsys.readouterr().err


def test_credentials_reach_the_command_and_nothing_else(script, sweep, capsys, monkeypatch, tmp_path):
    start = script("""
    found = [os.environ["MY_TOKEN"], os.environ["DB_PASSWORD"]]
    found += [given["--hf-token"], sys.argv[5].partition("=")[2]]
    found += [sys.argv[6].split(":")[2].split("@")[0], json.load(open(sys.argv[7]))["hub"]["token"]]
    note(json.dumps(found))
    for text in " ".join(found) + "\\n":
        print(text, end="", flush=True)
    print(sys.argv, f"loss: {x}")
    sys.exit(found[0] if x == 2 else 0)
    """)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))

    def run(version, options, status=0):
        values = [f"made-up{version}x{index}" for index in range(6)]
        monkeypatch.setenv("DB_PASSWORD", values[1])
        Path("c.json").write_text(json.dumps({"size": 1, "hub": {"token": values[5]}}))
        command = [f"MY_TOKEN={values[0]}", *start, *X, "--hf-token", values[2], f"--api_key={values[3]}"]
        command += [f"https://me:{values[4]}@localhost/a.csv", "c.json"]
        sweep(options, command, ["x={choices: [1, 2, 3], prior: 1}", "size=4"], status)
        assert status or given()[-1] == values

    run("old", "--budget 1x")
    run("new", "--budget 4x")
    run("new", "--average 2", status=2)
    assert sorted(trial.state for trial in tunestream.load("study").trials) == [
        "failed",
        "finished",
        "finished",
    ]
    assert not [
        file for file in Path("study").rglob("*") if file.is_file() and b"made-up" in file.read_bytes()
    ]
    assert "made-up" not in str(capsys.readouterr()) and not os.listdir(tempfile.tempdir)
    variables = {"MY_TOKEN": "a b", "HF_TOKEN": "c", "API_KEY": "d", "URL_PASSWORD": "e"}
    subprocess.run(["sh", "study/repeat.sh"], env=os.environ | variables, check=True, capture_output=True)
    assert given()[-1] == ["a b", "made-upnewx1", "c", "d", "e", "***"]


@pytest.mark.parametrize(
    "line",
    [
        ["x=1", "hub_token=made-up", "--", "true", "{x}", "{hub_token}"],
        ["x=['s3://me:made-up@localhost/a']", "--", "true", "{x}"],
        ["x=1", "--", "python train.py --password made-up", "{x}"],
    ],
)
def test_a_refusal_quotes_no_credential(script, capsys, line):
    assert main(["sweep", "--metric=loss", *line]) == 2
    assert "made-up" not in capsys.readouterr().err


def test_credentials_are_told_from_other_settings():
    plain = ["--eos-token", "STOP", "pad_token=<pad>", "--max_tokens=100000", "--label-key", "category"]
    plain += [
        "--tokenizer",
        "gpt2",
        "--use_auth_token",
        "True",
        "--token={t}",
        "http://host:80/a@b",
        "git@host:a",
    ]
    assert hide_words(plain) == plain
    assert hide_words(["WANDB_KEY=abcdefgh", "--password", "a b,c", "+db.password=1"]) == (
        ["WANDB_KEY=***", "--password", "***", "+db.password=***"]
    )
    assert hide(
        "A_TOKEN=abc run --secret 'def' {'apiKey': 'g h'} u://a:b@c/d@e/f?v=1&token=ijk Bearer abcdefgh1"
    ) == ("A_TOKEN=*** run --secret '***' {'apiKey': '***'} u://a:***@e/f?v=1&token=*** Bearer ***")
