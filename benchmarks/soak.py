"""Kill studies with SIGKILL at random moments, resume them, and compare each with an unbroken one.

    python benchmarks/soak.py                                   # tune() on a small PyTorch network
    python benchmarks/soak.py --faults [--workers 2]            # with outages, hangs and sick workers too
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
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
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


FAULTS = ("outage", "blip", "hang", "sick")
STOPPED = 3


def exposed_objective(faults, trial):
    """Without torch, so that a new worker is up at once. Each file in `faults` brings one on."""

    def strikes(name):
        with suppress(FileNotFoundError):
            (faults / name).unlink()
            (faults / f"met-{name}").touch()
            return True

    state = {"weights": np.zeros(8)}
    trial.autosave(0.02)
    for _ in trial.steps(state=state):
        if strikes("hang"):
            time.sleep(3600)
        if strikes("sick") or os.environ.get("SICK"):
            os.environ["SICK"] = "for the life of this process"
            raise RuntimeError("CUDA error: unspecified launch failure")
        if (faults / "outage").exists() or strikes("blip"):
            (faults / "met-outage").touch()
            (faults / "gone").read_text()
        inputs = np.random.randn(trial.params["batch"], 8)
        state["weights"] -= trial.params["lr"] * inputs.T @ (inputs @ state["weights"] - inputs.sum(1))
        time.sleep(0.003)
    trial.record(weights=state["weights"])
    return np.log1p(np.abs(state["weights"] - 1).sum())


def tune_exposed(workers, out):
    space = {
        "lr": {"low": 1e-5, "high": 0.05, "log": True, "prior": 1e-4},
        "batch": {"low": 1, "high": 16, "prior": 4},
    }
    exposed = partial(exposed_objective, out.with_name("faults"))
    try:
        tunestream.tune(exposed, space, steps=60, budget="10x", out=out, timeout=2, workers=workers)
    except tunestream.TunestreamError as error:
        os._exit(STOPPED if "worked before" in str(error) else print(error) or 1)


def fine_tune(arguments, out):
    from tunestream.cli import main

    os.environ["TUNESTREAM_CACHE"] = f"{out}-cache"  # Cold for each study, so kills land in its writes too.
    with open(f"{out}.log", "w") as sys.stderr, open(os.devnull, "w") as sys.stdout:
        status = main(["run", *arguments, "--out", str(out)])
    os._exit(status)


def attempt(study, out, seconds=None, fault=None):
    """The exit status. A `fault` comes after `seconds`, and the kill some time later."""
    process = multiprocessing.get_context("fork").Process(target=study, args=(out,))
    process.start()
    process.join(seconds)
    if fault and process.is_alive() and ended_segments(out):
        path, more_seconds = fault
        path.touch()
        process.join(more_seconds)
    process.kill()
    process.join()
    if process.exitcode > 0 and not (fault and process.exitcode == STOPPED):
        log = Path(f"{out}.log")
        sys.exit(f"The study in {out} failed.\n{log.read_text() if log.exists() else ''}")
    return process.exitcode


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


def is_sound(out):
    """For several workers, whose order varies: no trial failed, and the budget was used."""
    result = tunestream.load(out)
    return all(trial.state != "failed" for trial in result.trials) and 540 <= result.steps_spent <= 600


def soak(study, folder, wanted, rng, faults=(), exact=True):
    began = time.monotonic()
    attempt(study, folder / "unbroken")
    seconds, expected = time.monotonic() - began, essence(folder / "unbroken")
    kills = studies = equal = 0
    met = Counter()
    (folder / "faults").mkdir()
    while kills < wanted:
        out, before, span = folder / f"study-{studies}", [], seconds / 3
        while True:
            fault = faults and (folder / "faults" / faults[met.total() % len(faults)], rng.uniform(0, 4))
            status = attempt(study, out, *((rng.uniform(0, span), fault) if kills < wanted else ()))
            struck = [path.name for path in (folder / "faults").iterdir() if not path.unlink()]
            met.update([fault[0].name] if any(name.startswith("met-") for name in struck) else [])
            if status == 0:
                break
            kills += status < 0
            after = ended_segments(out)
            assert after[: len(before)] == before, "a segment that had ended was lost"
            # Where nothing was gained, allow longer: the start and the verdict must also be got through.
            before, span = after, seconds / 3 if len(after) > len(before) else 1.2 * span
        found = essence(out) if exact or not is_sound(out) else expected
        for key in expected.keys() | found.keys():
            if found.get(key) != expected.get(key):
                print(f"{out.name}, {key}: {found.get(key)} != {expected.get(key)}", file=sys.stderr)
        studies, equal = studies + 1, equal + (found == expected)
        print(f"{kills} kills, {equal} of {studies} studies equal", file=sys.stderr, flush=True)
        shutil.rmtree(out)
    return {"kills": kills, "studies": studies, "equal": equal, **met}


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
    parser.add_argument("--faults", action="store_true")
    parser.add_argument("--workers", type=int, default=1)
    options, run_arguments = parser.parse_known_args()
    torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    torch.optim.AdamW([torch.zeros(1)])  # The first optimiser imports much of torch.
    tunestream.tune(lambda trial: 0, {"x": [0]}, steps=1, budget="1x", progress=False)
    if run_arguments:
        import_everything()
    study = partial(fine_tune, run_arguments) if run_arguments else tune_network
    with tempfile.TemporaryDirectory() as folder:
        rng = random.Random(options.seed)
        if options.faults:
            study = partial(tune_exposed, options.workers)
            report = soak(study, Path(folder), options.kills, rng, FAULTS, exact=options.workers == 1)
        else:
            report = soak(study, Path(folder), options.kills, rng)
    print(json.dumps(report))
    sys.exit(report["equal"] != report["studies"])


if __name__ == "__main__":
    main()
