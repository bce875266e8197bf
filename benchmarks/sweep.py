"""`tunestream sweep` beside Optuna's TPE, on one unmodified script and one thread. For Linux.

usage: sweep.py DATA digits|intents|intents-wide|characters|finetune [SEED ...]

TPE calls the script to its end 20 times. The sweep then gets half of TPE's wall time as its budget, and pays
for its own start and report. The winner's score is checked by running the script again.
"""

import ctypes
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import mean

import optuna

CALLS = 20


def log(low, high):
    return {"low": low, "high": high, "log": True}


def job(name, data):
    script = [sys.executable, str(Path(__file__).parent / "scripts" / f"{name.removesuffix('-wide')}.py")]
    script += ["--width=256"] * name.endswith("-wide")
    if name == "digits":
        space = {"lr": log(1e-4, 1.0), "momentum": {"low": 0.0, "high": 0.99}, "alpha": log(1e-6, 1.0)}
        return script, 10, space | {"noise": {"low": 0.0, "high": 0.5}}
    shares = {"dropout": {"low": 0.0, "high": 0.5}, "warmup": {"low": 0.0, "high": 0.3}}
    if name == "characters":
        space = {"lr": log(1e-4, 0.1), "weight-decay": log(1e-4, 1.0), "clip": log(0.01, 10.0)}
        return [*script, str(Path(data, "prose", "northanger-abbey.txt"))], 10, space | shares
    if name == "finetune":
        space = {"lr": log(1e-5, 0.01), "alpha": log(4.0, 128.0)}
        return [*script, str(Path(data, "e2e", "devset.csv"))], 10, space | shares
    space = {"lr": log(1e-4, 0.1), "weight-decay": log(1e-4, 1.0), "init": log(0.01, 1.0)}
    space |= {"dropout": {"low": 0.0, "high": 0.7}, "word-dropout": {"low": 0.0, "high": 0.5}}
    return [*script, str(Path(data, "banking77", "train.csv"))], 20, space


def score(script, params):
    command = [*script, *(f"--{name}={value}" for name, value in params.items())]
    # In a session of its own, as a sweep's trial is: Linux shares a busy processor out by session.
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    return float("nan" if done.returncode else re.findall(r"val_loss: (\S+)", done.stdout)[-1])


def clocks():
    with suppress(ChildProcessError):
        while True:
            os.wait()
    usage = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return time.monotonic(), sum(each.ru_utime + each.ru_stime for each in usage)


def since(before):
    return {
        name: round(now - then, 1) for name, now, then in zip(("wall", "cpu"), clocks(), before, strict=True)
    }


def with_tpe(script, space, seed):
    before, study = clocks(), optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(lambda t: score(script, {k: t.suggest_float(k, **v) for k, v in space.items()}), CALLS)
    halfway = min(trial.value for trial in study.trials[: CALLS // 2] if trial.value is not None)
    return {"score": study.best_value, "halfway": halfway, **since(before), "trials": CALLS}


def with_sweep(script, steps, space, seed, seconds):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "tunestream", "sweep", "--metric=val_loss", f"--steps={steps}"]
        command += [f"--budget={seconds}s", f"--seed={seed}", f"--out={out}"]
        command += [f"{name}={json.dumps(entry)}" for name, entry in space.items()]
        command += ["--", *script, *(f"--{name}={{{name}}}" for name in space)]
        before = clocks()
        subprocess.run(command, check=True, capture_output=True)
        cost, result = since(before), json.loads(Path(out, "result.json").read_text())
    value = score(script, result["best"]["params"])
    assert abs(value - result["best"]["value"]) < 1e-4
    states = [trial["state"] for trial in result["trials"]]
    return {"score": value, **cost, "trials": len(states), "finished": states.count("finished")}


def main(data, name, *seeds):
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: no orphan's CPU time goes uncounted.
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    script, steps, space = job(name, data)
    rows = []
    for seed in map(int, seeds or range(5)):
        tpe = with_tpe(script, space, seed)
        rows.append({"tpe": tpe, "sweep": with_sweep(script, steps, space, seed, tpe["wall"] / 2)})
        print(name, seed, json.dumps(rows[-1]), flush=True)
    for side in rows[0]:
        print(side, {key: round(mean(row[side][key] for row in rows), 4) for key in rows[0][side]})


if __name__ == "__main__":
    main(*sys.argv[1:])
