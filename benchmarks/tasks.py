"""Each task beside its usual library, on one thread.

usage: tasks.py race DATA RESULTS.jsonl JOB ...    a study with no settings, and the library with Optuna
       tasks.py speed DATA JOB ...                 two epochs of each, and the process's peak memory
       tasks.py record DATA JOB[:KEY=VALUE,...] ...  add a single run to tasks.jsonl
       tasks.py                                    print the recorded runs

The jobs are in task_jobs.py. In 20 trials the peer chooses its rate, batch size and epochs. It is pruned by
the median, and counts with its best epoch. It is kept in RESULTS.jsonl. Times are CPU times of whole
processes.
"""

import copy
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from commands import read_rows
from task_images import JOBS as IMAGE_JOBS
from task_jobs import JOBS
from task_seq2seq import JOBS as SEQ2SEQ_JOBS

JOBS |= SEQ2SEQ_JOBS | IMAGE_JOBS
TABLE = Path(__file__).with_suffix(".jsonl")
TRIALS, MOST_EPOCHS, RECORDED_EPOCHS = 20, 8, 5


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, function, *arguments).result()


def measured(function, *arguments):
    found, usage = function(*arguments), resource.getrusage(resource.RUSAGE_SELF)
    return found | {"seconds": round(time.process_time(), 1), "megabytes": usage.ru_maxrss // 1024}


def peer_of(name, rows):
    return (job := JOBS[name]).peer(job.model, job.max_length, rows)


def trained(peer, model, callbacks=(), **settings):
    import transformers

    trainer = peer.trainer(model, **settings)
    trainer.remove_callback(transformers.PrinterCallback)
    for callback in callbacks:
        trainer.add_callback(callback)
    began = time.perf_counter()
    trainer.train()
    return time.perf_counter() - began


def peer_search(name, rows):
    import optuna
    import transformers

    peer, best = peer_of(name, rows), {"validation": -float("inf")}

    def objective(trial):
        model, scores = peer.load(), []

        class EachEpoch(transformers.TrainerCallback):
            def on_epoch_end(self, *_, **__):
                scores.append(JOBS[name].sign * float(peer.score(model, "validation")))
                if scores[-1] > best["validation"]:
                    best.update(
                        validation=scores[-1], params=trial.params, state=copy.deepcopy(model.state_dict())
                    )
                trial.report(scores[-1], len(scores))
                if trial.should_prune():
                    raise optuna.TrialPruned

        trained(
            peer,
            model,
            [EachEpoch()],
            learning_rate=trial.suggest_float("learning_rate", 1e-5, 1e-3, log=True),
            num_train_epochs=trial.suggest_int("epochs", 1, MOST_EPOCHS),
            per_device_train_batch_size=trial.suggest_categorical("batch_size", [4, 8, 16, 32]),
        )
        return max(scores)

    sampler, pruner = optuna.samplers.TPESampler(seed=0), optuna.pruners.MedianPruner()
    optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner).optimize(objective, TRIALS)
    (model := peer.load()).load_state_dict(best.pop("state"))
    return best | {"test": float(peer.score(model, "test"))}


def study(name, rows, scratch, keys):
    import tunestream

    job = JOBS[name]
    data, validation, test = (
        job.write(rows[split], split, scratch) for split in ("train", "validation", "test")
    )
    own = {"model": job.model, "task": job.task, "data": data, "validation": validation, "test": test}
    train = {"max_length": job.max_length} if job.max_length else {}
    keys = keys | {"train": train | keys.get("train", {}), "out": tempfile.mkdtemp(dir=scratch)}
    return tunestream.run(own | keys, progress=False)


def our_search(name, rows, scratch):
    result = study(name, rows, scratch, {})
    scores = {
        "test": result.best.metrics[JOBS[name].metric],
        "default": result.default.metrics[JOBS[name].metric],
    }
    return scores | {"rate": result.best.params["learning_rate"], "best": str(result.path / "best")}


def library_score(name, rows, folder):
    return {"test": float((peer := peer_of(name, rows)).score(peer.load(folder), "test"))}


def race(folder, results, *names):
    for name in names:
        rows, known = JOBS[name].rows(Path(folder)), read_rows(results) if os.path.exists(results) else []
        if not (peer := next((row for row in known if row["job"] == name), None)):
            peer = {"job": name} | alone(peer_search, name, rows)
            with open(results, "a") as file:
                print(json.dumps(peer), file=file)
        print(f"{name}, peer: {peer['test']:.4f} in {peer['seconds']:.0f} s, {peer['params']}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            ours = alone(our_search, name, rows, scratch)
            saved = alone(library_score, name, rows, ours["best"])["test"]
        print(
            f"{name}, ours: {ours['test']:.4f} in {ours['seconds']:.0f} s, "
            f"1/{peer['seconds'] / ours['seconds']:.1f} of the time, at {ours['rate']:g}; "
            f"one epoch {ours['default']:.4f}; in the library {saved:.4f}",
            flush=True,
        )


def peer_epochs(name, rows):
    peer = peer_of(name, rows)
    return {"training": trained(peer, peer.load(), num_train_epochs=2, per_device_train_batch_size=16)}


def our_epochs(name, rows, scratch):
    keys = {"budget": "1x", "train": {"length": "2 epochs", "batch_size": 16, "keep": "last"}}
    return {"training": study(name, rows, scratch, keys).train_seconds}


def speed(folder, *names):
    for name in names:
        rows = JOBS[name].rows(Path(folder))
        rows |= {split: rows[split][:16] for split in ("validation", "test")}
        with tempfile.TemporaryDirectory() as scratch:
            peer, ours = alone(peer_epochs, name, rows), alone(our_epochs, name, rows, scratch)
        memory = f"{ours['megabytes']} MB against {peer['megabytes']}"
        print(f"{name}: {peer['training'] / ours['training']:.2f} times the speed, in {memory}", flush=True)


def record(folder, *wanted):
    from ruamel.yaml import YAML

    for name, _, settings in (each.partition(":") for each in wanted):
        changes = {k: YAML(typ="safe").load(v) for k, v in (s.split("=") for s in settings.split(",") if s)}
        train = {"length": f"{RECORDED_EPOCHS} epochs", "schedule_length": "1 epoch"}
        train = ({"length": train["length"]} if changes.get("method") == "full" else train) | changes
        with tempfile.TemporaryDirectory() as scratch:
            keys = {"budget": "1x", "metric": JOBS[name].metric, "train": train}
            result = study(name, JOBS[name].rows(Path(folder)), scratch, keys)
        [trial] = result.trials
        row = {"job": name, "changes": changes, "rate": trial.params["learning_rate"]}
        row |= {"base": round(result.base.validation, 4), "curve": [round(v, 4) for _, v in trial.curve]}
        with open(TABLE, "a") as file:
            print(json.dumps(row), file=file)
        print(row, f"{time.process_time():.0f} s", flush=True)


def show():
    for row in sorted(read_rows(TABLE), key=lambda row: (row["job"], row["rate"])):
        others = " ".join(f"{key}={value}" for key, value in row["changes"].items() if key != "learning_rate")
        best = (max if JOBS[row["job"]].sign > 0 else min)(row["curve"])
        scores = f"base {row['base']:.3f}, one epoch {row['curve'][0]:.3f}, best {best:.3f}"
        print(f"{row['job']:<18}{row['rate']:<8g}{scores}  {others}")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    command, *arguments = sys.argv[1:] or ["show"]
    {"race": race, "speed": speed, "record": record, "show": show}[command](*arguments)
