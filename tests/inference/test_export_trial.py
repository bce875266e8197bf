"""`tunestream export --trial`, and an export that was killed."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from studies import inspected, plain_loss
from transformers import AutoModelForCausalLM

from tunestream.cli import main


@pytest.fixture
def folder(weak, tmp_path):
    return shutil.copytree(weak.path, tmp_path / "study")


def test_a_trial_that_lost_is_handed_over_with_its_own_score(
    trained, command, capsys, tmp_path, model_folder, monkeypatch
):
    monkeypatch.chdir(model_folder.parent)  # An exported adapter looks for a local base model here.
    result = trained("several", budget="2x", **{"try": {"learning_rate": 0.003}})
    loser = result.trials[result.default.trial]
    assert loser.value > result.best.value
    examples = inspected(result.study, tmp_path, capsys, "validation")
    for flags, kind in (([], AutoPeftModelForCausalLM), (["--merge"], AutoModelForCausalLM)):
        to = command("export", result.path, "--trial", loser.number, *flags)[0].strip()
        assert plain_loss(kind.from_pretrained(to), examples) == pytest.approx(loser.value, rel=1e-5)
    assert to.endswith("trial-0-merged") and not any("adapter" in name for name in os.listdir(to))
    assert json.loads((result.path / "trial-0" / "trial.json").read_text())["params"] == loser.params
    assert "--to" in command("export", result.path, "--trial", result.best.trial, "--to", to, status=2)[1]


@pytest.mark.parametrize("name", ["good", "classifier", "dpo"])
def test_the_winners_trial_is_the_model_in_best(name, request, command, tmp_path):
    result = request.getfixturevalue(name)
    command("export", result.path, "--trial", result.best.trial, "--to", tmp_path)
    for file in (result.path / "best").iterdir():
        if file.suffix == ".safetensors":
            torch.testing.assert_close(load_file(tmp_path / file.name), load_file(file), rtol=0, atol=0)
        elif file.suffix == ".json" and file.name != "adapter_config.json":
            assert json.loads((tmp_path / file.name).read_text()) == json.loads(file.read_text())


def test_without_a_checkpoint_the_trials_that_have_one_are_named(weak, folder, command):
    held = {int(file.name.split("-")[1]) for file in (folder / "checkpoints").iterdir()}
    dropped = min({0, 1, 2} - held)
    for number in (dropped, 9, -1):
        err = command("export", folder, "--trial", number, status=2)[1]
        assert (
            f"no checkpoint of trial {number}" in err
            and f"loss: {weak.best.trial} ({weak.best.value:.3f})" in err
        )
    next((folder / "checkpoints").glob(f"trial-{weak.best.trial}-*")).write_bytes(b"half")
    assert "damaged" in command("export", folder, "--trial", weak.best.trial, status=2)[1]


WATCHING_IMPORTS = """
import json, sys
from tunestream.cli import main

def watch(event, details):
    if event == "import" and details[0] == "bitsandbytes":
        print("kernels hidden:", sys.modules.get("kernels", 0) is None)

sys.addaudithook(watch)
sys.exit(max(map(main, json.loads(sys.argv[1]))))
"""


def test_no_command_lets_bitsandbytes_fetch_a_kernel(folder, project):
    """It would as it is imported, which happens once a process. Only the last command needs it."""
    data = ["--data", str(project / "new.jsonl")]
    commands = [["eval", str(folder), *data], ["export", str(folder), "--trial", "0"]]
    commands += [["export", str(folder), "--merge"]]
    done = subprocess.run(
        [sys.executable, "-c", WATCHING_IMPORTS, json.dumps(commands)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Merging the adapter" in done.stderr, done.stderr
    assert {line for line in done.stdout.splitlines() if "hidden" in line} == {"kernels hidden: True"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs a process to kill.")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_export_does_not_block_the_same_command(folder, tmp_path, exists):
    to = tmp_path / "out [1]" / "model [1]"
    (to if exists else to.parent).mkdir(parents=True)
    arguments = ["export", str(folder), "--to", str(to)]
    if not (child := os.fork()):
        try:
            os.renames = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            main(arguments)
        finally:
            os._exit(0)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1]) and list(to.parent.rglob(".export"))
    assert main(arguments) == 0
    assert os.listdir(to.parent) == [to.name] and set(os.listdir(to)) == set(os.listdir(folder / "best"))
