"""Kill studies with SIGKILL at random moments, resume them, and compare each with an unbroken one.

    python benchmarks/soak.py                                   # tune() on a small PyTorch network
    python benchmarks/soak.py --model M --data FILE [key=value ...]     # `tunestream run`

Each attempt is forked from this process, which has done the imports, so the kills land in the study itself.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import pkgutil
import random
import shutil
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

import tunestream


def objective(trial):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, trial.params["width"]),
        torch.nn.Dropout(0.1),
        torch.nn.ReLU(),
        torch.nn.Linear(trial.params["width"], 1),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=trial.params["lr"])

    def loss(rows):
        inputs = torch.randn(rows, 8)
        return (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()

    trial.autosave(0.005)
    for step in trial.steps(model=model, optimizer=optimizer):
        loss(16).backward()
        optimizer.step()
        optimizer.zero_grad()
        trial.record(tokens=step + 1 - trial.start)
    trial.record(weights=sum(parameter.sum() for parameter in model.parameters()))
    return loss(256)


def tune_network(out):
    space = {
        "lr": {"low": 1e-4, "high": 1.0, "log": True, "prior": 1e-3},
        "width": {"low": 4, "high": 64, "prior": 16},
    }
    tunestream.tune(
        objective, space, steps=60, budget="10x", out=out, checkpoint_limit="250kB", progress=False
    )


def fine_tune(arguments, out):
    from tunestream.cli import main

    os.environ["TUNESTREAM_CACHE"] = f"{out}-cache"  # Cold for each study, so kills land in its writes too.
    with open(f"{out}.log", "w") as sys.stderr, open(os.devnull, "w") as sys.stdout:
        status = main(["run", *arguments, "--out", str(out)])
    os._exit(status)


def attempt(study, out, seconds=None):
    """Whether the study ended by itself."""
    process = multiprocessing.get_context("fork").Process(target=study, args=(out,))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode > 0:
        log = Path(f"{out}.log")
        sys.exit(f"The study in {out} failed.\n{log.read_text() if log.exists() else ''}")
    return process.exitcode == 0


def essence(out):
    """All of the result but its times, and the trained weights."""
    result = json.loads((out / "result.json").read_text())
    kept = {key: result[key] for key in ("base", "default", "best", "gain", "tokens", "steps_spent")}
    for trial in result["trials"]:
        kept[trial["number"]] = [trial[key] for key in ("state", "params", "curve")]
        kept[trial["number"]].append(trial["records"].get("weights"))
    for path in out.glob("best/*.safetensors"):
        kept[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    kept["files"] = sorted(path.name for path in out.iterdir())
    kept["checkpoints"] = sorted(path.name.split("-")[1] for path in out.glob("checkpoints/*"))
    return kept


def ended_segments(out):
    return tunestream.load(out).segments if (out / "study.db").exists() else []


def soak(study, folder, wanted, rng):
    began = time.monotonic()
    attempt(study, folder / "unbroken")
    seconds, expected = time.monotonic() - began, essence(folder / "unbroken")
    kills = studies = equal = 0
    while kills < wanted:
        out, before, span = folder / f"study-{studies}", [], seconds / 3
        while not attempt(study, out, rng.uniform(0, span) if kills < wanted else None):
            kills += 1
            after = ended_segments(out)
            assert after[: len(before)] == before, "a segment that had ended was lost"
            # Where nothing was gained, allow longer: the start and the verdict must also be got through.
            before, span = after, seconds / 3 if len(after) > len(before) else 1.2 * span
        found = essence(out)
        for key in expected.keys() | found.keys():
            if found.get(key) != expected.get(key):
                print(f"{out.name}, {key}: {found.get(key)} != {expected.get(key)}", file=sys.stderr)
        studies, equal = studies + 1, equal + (found == expected)
        print(f"{kills} kills, {equal} of {studies} studies equal", file=sys.stderr, flush=True)
        shutil.rmtree(out)
    return {"kills": kills, "studies": studies, "equal": equal}


def import_everything():
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    for module in pkgutil.walk_packages(tunestream.__path__, "tunestream."):
        if module.name.split(".")[1] in ("cli", "data", "report", "study", "train"):
            with suppress(ImportError):  # An extra that is not installed.
                import_module(module.name)
    for name in ("datasets", "peft"):
        import_module(name)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options, run_arguments = parser.parse_known_args()
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    torch.optim.AdamW([torch.zeros(1)])  # The first optimiser imports much of torch.
    tunestream.tune(lambda trial: 0, {"x": [0]}, steps=1, budget="1x", progress=False)
    if run_arguments:
        import_everything()
    study = partial(fine_tune, run_arguments) if run_arguments else tune_network
    with tempfile.TemporaryDirectory() as folder:
        report = soak(study, Path(folder), options.kills, random.Random(options.seed))
    print(json.dumps(report))
    sys.exit(report["equal"] != report["studies"])


if __name__ == "__main__":
    main()
