"""`tunestream sweep` and `init --from` with real trainers, on a tiny model.

usage: sweep_trainers.py FOLDER trl|torchrun|torchtune|axolotl [PROGRAM]

The last two need environments of their own, and PROGRAM is the absolute path of `tune` or `axolotl` there.
torchtune 0.6.1 imports with torchao==0.11.0.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from statistics import mean

import psutil
from ruamel.yaml import YAML

import tunestream

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))
RATE = "{low: 1e-4, high: 1e-1, log: true}"


def call(line):
    print("$ tunestream", line, flush=True)
    subprocess.run([sys.executable, "-m", "tunestream", *shlex.split(line)], check=True)


def prepare():
    from tiny import colour_rows, save_tiny_model, tiny_tokenizer, write_jsonl

    save_tiny_model(Path("model"), "qwen2")
    tiny_tokenizer().backend_tokenizer.model.save("model")
    Path("data").mkdir(exist_ok=True)
    for seed, (split, rows) in enumerate({"train": 160, "test": 16}.items()):
        write_jsonl(Path("data", f"{split}.jsonl"), colour_rows(rows, seed))


def check(steps, saved, printed, average=1, within=1e-3):
    """The winner has every report and its model, others were stopped, and its command repeats it."""
    result = tunestream.load("study")
    best = result.trials[result.best.trial]
    assert len(best.curve) == steps and list(Path(best.records["folder"]).rglob(saved))
    assert any(trial.state == "paused" for trial in result.trials)
    assert not any(trial.state == "failed" for trial in result.trials)
    for process in set(psutil.process_iter()) - {psutil.Process()}:
        with suppress(psutil.Error):
            assert not (process.cwd() == os.getcwd() and "study/trials" in " ".join(process.cmdline()))
    output = subprocess.check_output(["sh", "study/repeat.sh"], stderr=subprocess.STDOUT, text=True)
    again = mean(map(float, [value for value, _ in groupby(re.findall(printed, output))][-average:]))
    assert abs(again - result.best.value) < within, again
    print(
        f"Steps of the trials: {[t.step for t in result.trials]}. Best {best.value:.4f}, again {again:.4f}."
    )


def carry_over(config):
    call(f"init --from {config} --force")
    call("run study.yaml --budget 1x --out built-in")


def trl():
    prepare()
    config = {"model_name_or_path": "model", "dataset_name": "data", "output_dir": "out", "use_cpu": True}
    config |= {"use_peft": True, "lora_r": 8, "lora_target_modules": ["q_proj", "v_proj"], "bf16": False}
    config |= {"learning_rate": 2e-4, "num_train_epochs": 1, "per_device_train_batch_size": 4}
    YAML().dump(config | {"eval_strategy": "steps", "eval_steps": 0.1}, Path("sft.yaml"))
    options = "--metric eval_loss --steps 10 --budget 1.5x --out study"
    call(f"sweep 'learning_rate={RATE}' 'lora_r=[4, 16]' {options} -- trl sft --config sft.yaml")
    check(10, "adapter_model.safetensors", r"'eval_loss': '?([\d.]+)")
    carry_over("sft.yaml")


def torchrun():
    launch = f"torchrun --standalone --nproc-per-node 2 {shlex.quote(str(HERE / 'scripts/distributed.py'))}"
    options = "--metric val_loss --steps 10 --budget 1.5x --out study"
    call(f"sweep 'lr={RATE}' {options} -- {launch} --lr {{lr}} --out {{trial.folder}}")
    check(10, "model.pt", r"val_loss: (\S+)")


def torchtune(tune):
    prepare()
    subprocess.run([tune, "cp", "qwen2_5/0.5B_lora_single_device", "lora.yaml"], check=True)
    config = YAML().load(Path("lora.yaml"))
    sizes = {"vocab_size": 384, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 32}
    config["model"] |= {"_component_": "torchtune.models.qwen2.lora_qwen2", **sizes}
    config["model"] |= {"intermediate_dim": 64, "max_seq_len": 1024}
    added = json.loads(Path("model/tokenizer.json").read_text())["added_tokens"]
    config["tokenizer"] = {
        "_component_": "torchtune.models.qwen2.Qwen2Tokenizer",
        "path": "model/vocab.json",
        "merges_file": "model/merges.txt",
        "special_tokens": {token["content"]: token["id"] for token in added},
    }
    config["checkpointer"]["checkpoint_dir"] = "model"
    config["dataset"] = {
        "_component_": "torchtune.datasets.instruct_dataset",
        "source": "json",
        "data_files": "data/train.jsonl",
        "column_map": {"input": "prompt", "output": "completion"},
    }
    config["lr_scheduler"]["num_warmup_steps"] = 2
    config |= {"device": "cpu", "dtype": "fp32", "seed": 0, "gradient_accumulation_steps": 2}
    YAML().dump(config, Path("lora.yaml"))
    options = "--metric Loss --steps 40 --average 5 --budget 1.2x --out study"
    launch = f"{shlex.quote(tune)} run lora_finetune_single_device --config lora.yaml"
    call(f"sweep 'optimizer.lr={RATE}' 'model.lora_rank=[4, 16]' {options} -- {launch}")
    check(40, "adapter_model.safetensors", r"\|Loss: ([\d.]+)", average=5)
    carry_over("lora.yaml")


def axolotl(program):
    prepare()
    os.environ["PATH"] = f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"  # For its accelerate.
    os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
    columns = {"field_instruction": "prompt", "field_output": "completion", "format": "{instruction}"}
    config = {"base_model": "model", "datasets": [{"path": "data/train.jsonl", "type": columns}]}
    config |= {"val_set_size": 0.1, "eval_steps": 0.1, "output_dir": "out", "sequence_len": 128}
    config |= {"adapter": "lora", "lora_r": 8, "lora_alpha": 16, "lora_target_linear": True}
    config |= {
        "learning_rate": 2e-4,
        "num_epochs": 1,
        "micro_batch_size": 4,
        "gradient_accumulation_steps": 1,
    }
    config |= {"max_steps": 30, "bf16": False, "optimizer": "adamw_torch", "dataset_num_proc": 1}
    config |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o")}  # They need a GPU.
    YAML().dump(config, Path("lora.yml"))
    options = "--metric eval_loss --steps 11 --budget 1.2x --out study"
    call(f"sweep 'learning_rate={RATE}' {options} -- axolotl train lora.yml")
    # Axolotl seeds nothing before it draws the adapter's first weights.
    check(11, "adapter_model.safetensors", r"'eval_loss': '?([\d.]+)", within=0.05)
    carry_over("lora.yml")


if __name__ == "__main__":
    folder, trainer, *rest = sys.argv[1:]
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    {"trl": trl, "torchrun": torchrun, "torchtune": torchtune, "axolotl": axolotl}[trainer](*rest)
