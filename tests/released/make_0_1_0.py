"""Made the files in 0.1.0/, with release 0.1.0. It is kept as a record: never make them again.

It reaches into that release's modules to interrupt and to steer a study, so it runs with no other:
PYTHONPATH=RELEASE/src:RELEASE/tests OMP_NUM_THREADS=1 python tests/released/make_0_1_0.py

dpo, classify and full train on all of their rows in each update, without dropout. Their scores therefore
hold under any order of the data. Those of mixture hold only under the released order.
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
from reading_objective import tune_on_a_stream
from ruamel.yaml import YAML
from tiny import CHATML, COLOURS, colour_rows, tiny_config, write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast
from tunestream.search.policy import Policy
from tunestream.study.objective import FineTuning

import tunestream
from tunestream.search.history import Segment

ROWS = {
    "colours": colour_rows(30),
    "sums": [{"prompt": f"What is {i} and {i % 7}?", "completion": f"It is {i + i % 7}."} for i in range(20)],
    "pairs": [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "No idea."}
        for row in colour_rows(10)
    ],
    "labels": [
        {"text": f"the {thing} is {COLOURS[thing]} {i}", "label": thing}
        for i, thing in enumerate(["sky", "snow", "rose"] * 4)
    ],
    "notes": [{"text": f"{i} and {7 * i} and {11 * i}"} for i in range(4)],
    "few": colour_rows(3, seed=1),
}
STUDIES = {
    "mixture": """\
model: decoder
data: [colours.jsonl, sums.jsonl]
train: {lora_targets: [q_proj, v_proj]}
budget: 2.5x
""",
    "dpo": """\
model: decoder
task: dpo
data: pairs.jsonl
metric: loss
guard: {data: notes.jsonl, tolerance: 0.001}
train: {length: 20 epochs, batch_size: 8, lora_rank: 2, warmup: 0.1, beta: 0.2}
search: {learning_rate: {choices: [0.0003, 0.001, 0.005], prior: 0.0003}}
budget: 3x
""",
    "classify": """\
model: encoder
task: classify
data: labels.jsonl
train: {length: 20 epochs, batch_size: 10, lora_rank: 2, warmup: 0.1, weight_decay: 0.5}
search: {learning_rate: {choices: [0.001, 0.003], prior: 0.001}}
budget: 3x
""",
    # It overfits, so its last checkpoint is not its best.
    "full": """\
model: decoder
data: few.jsonl
validation: notes.jsonl
test: sums.jsonl
train: {method: full, length: 20 epochs, batch_size: 3, warmup: 0.1, weight_decay: 0.1, schedule: constant}
search: {learning_rate: {choices: [0.04, 0.05], prior: 0.04}}
budget: 3x
""",
    "finished": """\
model: decoder
data: [colours.jsonl, sums.jsonl]
train: {lora_rank: 2}
budget: 2x
""",
}
STREAMS = {
    "epochs": {"sources": ["colours.jsonl", "sums.jsonl"], "settings": {"epochs": 2, "seed": 3}, "taken": 65},
    "packed": {
        "sources": [{"path": "colours.jsonl", "weight": 3}, {"path": "sums.jsonl", "weight": 1}],
        "settings": {"pack": True, "max_length": 96},
        "taken": 5,
    },
}


def save_models(folder):
    """A vocabulary of just the rows' characters keeps the checkpoints of full fine-tuning small."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    texts = ["user\nassistant\n" + " ".join(row.values()) for rows in ROWS.values() for row in rows]
    backend.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=96, special_tokens=special))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[2], chat_template=CHATML)
    sizes = {"vocab_size": 96, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 96, "initializer_range": 0.2}
    decoder = tiny_config("llama", **sizes, num_key_value_heads=1, tie_word_embeddings=True)
    encoder = tiny_config("bert", **sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    for name, kind, config in (("decoder", AutoModelForCausalLM, decoder), ("encoder", AutoModel, encoder)):
        torch.manual_seed(0)
        kind.from_config(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return tokenizer


def run(name, **changes):
    return tunestream.run(YAML(typ="safe").load(Path(f"{name}.yaml")) | changes, progress=False)


def interrupt(name, when):
    """A Ctrl-C at the start of the first segment for which `when(trial)` holds."""
    train = FineTuning.__call__

    def interrupted(objective, trial):
        if when(trial):
            raise KeyboardInterrupt
        return train(objective, trial)

    with patch.object(FineTuning, "__call__", interrupted), suppress(KeyboardInterrupt):
        run(name)
    assert tunestream.load(name).status == "interrupted"


def continuations(name, scratch, unstarted=None):
    """Each trial's validation score at the later steps, and its scores at the end.

    `unstarted` changes the default into one more trial, which the stored study has yet to try.
    """
    stored = tunestream.load(name).trials

    def step_by_step(policy, trials, allowance):
        if unstarted and len(trials) == len(stored):
            return Segment(len(trials), trials[0].params | unstarted, 0, 1)
        paused = (t for t in trials if t.state == "paused")
        return next((Segment(t.number, t.params, t.step, t.step + 1) for t in paused), None)

    with patch.object(Policy, "decide", step_by_step):
        continued = run(name, out=shutil.copytree(name, scratch / name), budget="99x")
    trials = []
    for trial in continued.trials:

        def in_one_segment(policy, trials, allowance, params=trial.params):
            return None if trials else Segment(0, params, 0, 100)

        with patch.object(Policy, "decide", in_one_segment):
            unbroken = run(name, out=scratch / f"{name}-{trial.number}", guard=None).best
        assert trial.state == "finished" and trial.value == unbroken.validation
        # A segment that was running goes to its planned stop at once, so some steps have no score.
        scores = {step: round(value, 7) for step, value in trial.curve}
        final = {"test": unbroken.test, "guard": trial.records.get("guard")}
        trials.append({"params": trial.params, "validation": scores, **final})
    return {"base": continued.base, "guard": continued.get("guard"), "trials": trials}


def save_stream(tokenizer, sources, settings, taken):
    data = tunestream.stream(sources, tokenizer=tokenizer, **settings)
    items = iter(data)
    assert len(list(islice(items, taken))) == taken
    state = data.state_dict()
    rest = [item["input_ids"].tolist() for item in (items if "epochs" in settings else islice(items, 4))]
    return {"sources": sources, "settings": settings, "state": state, "next": rest}


def save_tune(folder, scratch):
    def stop_at_a_resumed_rival(trial):
        if trial.number == 2 and trial.start:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        tune_on_a_stream(folder, "3x", stop_at_a_resumed_rival)
    assert tunestream.load(folder / "tune").status == "interrupted"
    records = tune_on_a_stream(shutil.copytree(folder, scratch / "tune"), "4x").trials[2].records
    return {"read": records["read"], "left": records["left"]}


def write_json(path, values):
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in values.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def make(folder, scratch):
    tokenizer = save_models(folder)
    for name, rows in ROWS.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    for name, study in STUDIES.items():
        (folder / f"{name}.yaml").write_text(f"{study}device: cpu\nout: {name}\n")
    write_json(folder / "streams.json", {name: save_stream(tokenizer, **s) for name, s in STREAMS.items()})
    expected = {"made_in": str(folder), "tune": save_tune(folder, scratch)}
    interrupt("mixture", lambda trial: trial.number and trial.start)
    interrupt("dpo", lambda trial: trial.number and trial.start >= 10)
    interrupt("classify", lambda trial: trial.number and trial.start >= 10)
    interrupt("full", lambda trial: trial.start >= 10)
    run("finished")
    expected |= {name: continuations(name, scratch) for name in ("mixture", "dpo", "classify")}
    expected["full"] = continuations("full", scratch, unstarted={"learning_rate": 0.05})
    write_json(folder / "expected.json", expected)


if __name__ == "__main__":
    target = Path(__file__).absolute().with_name("0.1.0")
    # A study records the paths that it was made at, and the host's name.
    with tempfile.TemporaryDirectory() as scratch, patch("socket.gethostname", return_value="host"):
        os.environ["TUNESTREAM_CACHE"] = os.path.join(scratch, "cache")
        (folder := Path(scratch, target.name)).mkdir()
        os.chdir(folder)
        make(folder, Path(scratch))
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("report.html", ".lock"))
