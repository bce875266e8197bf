"""Made the files in f06032d/, with that commit. It is kept as a record: never make them again.

PYTHONPATH=RELEASE/src:RELEASE/tests:tests/released OMP_NUM_THREADS=1 python tests/released/make_f06032d.py

The commit writes format 1, as 26e0ddd does, with more in it. expected.json holds what it gave on going on.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

from overfitting_objective import tune_keeping_the_best
from tiny import COLOURS, colour_rows, write_jsonl
from transformers import AutoTokenizer

import tunestream
from tunestream.cli import main
from tunestream.finetune.objective import FineTuning

ASKED = [{"ask": row["prompt"], "say": row["completion"]} for row in colour_rows(36, seed=2)]
ROWS = {
    # Each prompt has a twin, which this commit puts into a split of its own.
    "twins": [
        row | {"prompt": prompt}
        for row in colour_rows(20)
        for prompt in (row["prompt"], row["prompt"].lower().rstrip("?"))
    ],
    "sums": [{"prompt": f"What is {i} and {i % 7}?", "completion": f"It is {i + i % 7}."} for i in range(20)],
    "labels": [
        {"text": f"the {thing} is {COLOURS[thing]} {i}", "label": thing}
        for i, thing in enumerate(["sky", "snow", "rose"] * 10)
    ],
    "asked": ASKED[:24],
    # Both begin with four of the training prompts, and are read without the training source's templates.
    "dev": [{"prompt": row["ask"], "completion": row["say"]} for row in ASKED[:4] + ASKED[24:30]],
    "exam": [{"prompt": row["ask"], "completion": row["say"]} for row in ASKED[4:8] + ASKED[30:]],
}
SMALL = "lora_rank: 2, lora_targets: [q_proj, v_proj]"
STUDIES = {
    "plain": f"model: decoder\ndata: twins.jsonl\ntrain: {{{SMALL}}}\nbudget: 2x\n",
    "paused": f"model: decoder\ndata: [twins.jsonl, sums.jsonl]\ntrain: {{{SMALL}}}\nbudget: 4x\n",
    "several": f"model: [decoder, other]\ndata: twins.jsonl\ntrain: {{{SMALL}}}\nbudget: 3x\n",
    "classify": "model: encoder\ntask: classify\ndata: labels.jsonl\ntrain: {lora_rank: 2}\nbudget: 2x\n",
    "given": f"""\
model: decoder
data: {{path: asked.jsonl, system: It is., prompt: "{{ask}}", completion: "{{say}}"}}
validation: dev.jsonl
test: exam.jsonl
train: {{{SMALL}}}
budget: 2x
""",
}
SCRIPT = """\
import sys

for epoch in range(1, 11):
    print(f"epoch {epoch} val_loss: {(float(sys.argv[1]) - 0.3) ** 2 + 1 / epoch:.6f}")
"""
SWEEP = """\
command: python3 train.py {x} --clip={clip} --fast={fast}
search:
  x: {low: 0.0, high: 1.0, prior: 0.9}
  clip: [null, 1.0]
  fast: [true, false]
metric: val_loss
steps: 10
budget: 4x
out: sweep
"""
STREAM = {"sources": [{"path": "twins.jsonl", "weight": 3}, "sums.jsonl"], "settings": {"seed": 3}}


def save_models(folder):
    from safetensors.torch import load_file, save_file

    for name, model in (("decoder", "decoder"), ("other", "decoder"), ("encoder", "encoder")):
        shutil.copytree(Path(__file__).with_name("0.1.0") / model, folder / name)
    weights = folder / "other" / "model.safetensors"
    save_file({key: 0.5 * value for key, value in load_file(weights).items()}, weights, {"format": "pt"})


def pause(name):
    """A Ctrl-C as the first paused trial but the default is resumed."""
    train = FineTuning.__call__

    def interrupted(objective, trial):
        if trial.number and trial.start:
            raise KeyboardInterrupt
        return train(objective, trial)

    with patch.object(FineTuning, "__call__", interrupted), suppress(KeyboardInterrupt):
        tunestream.run(f"{name}.yaml", progress=False)
    assert tunestream.load(name).status == "interrupted"


def going_on(name, scratch):
    copy = shutil.copytree(name, scratch / name)
    assert main(["run", f"{name}.yaml", "--out", str(copy), "--budget", "5x"]) == 0
    result = tunestream.load(copy).to_dict()
    trials = [{key: trial[key] for key in ("params", "curve")} for trial in result["trials"]]
    return {key: result[key] for key in ("base", "default", "best")} | {"trials": trials}


def save_stream(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder / "decoder")
    data = tunestream.stream(STREAM["sources"], tokenizer=tokenizer, **STREAM["settings"])
    items = iter(data)
    assert len(list(islice(items, 75))) == 75
    return STREAM | {"state": data.state_dict(), "next": [i["input_ids"].tolist() for i in islice(items, 8)]}


def make(folder, scratch):
    save_models(folder)
    for name, rows in ROWS.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    expected = {"made_in": str(folder), "stream": save_stream(folder)}
    for name, study in STUDIES.items():
        (folder / f"{name}.yaml").write_text(f"{study}device: cpu\nout: {name}\n")
        pause(name) if name == "paused" else tunestream.run(f"{name}.yaml", progress=False)
        expected[name] = going_on(name, scratch)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "sweep.yaml").write_text(SWEEP)
    assert main(["sweep", "sweep.yaml"]) == 0
    tune_keeping_the_best(folder, "4x")
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name("f06032d")
    # A study records the paths that it was made at, and the host's name.
    with tempfile.TemporaryDirectory() as scratch, patch("socket.gethostname", return_value="host"):
        os.environ["TUNESTREAM_CACHE"] = os.path.join(scratch, "cache")
        (folder := Path(scratch, target.name)).mkdir()
        os.chdir(folder)
        make(folder, Path(scratch))
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("report.html", ".lock"))
