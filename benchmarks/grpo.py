"""Training with rewards, beside TRL's GRPOTrainer, on one thread.

usage: grpo.py race DATA WORK JOB[:SIDE,...] ...        a study, TRL's defaults, and TRL with Optuna
       grpo.py record DATA WORK JOB:CHOICE[@SEED],...   add single runs to grpo.jsonl
       grpo.py                                          print what is recorded

The jobs are in grpo_jobs.py, and WORK keeps their rows and starting models. The study has only a budget. In
10 trials the peer chooses its rate, group size, temperature and KL weight for adapters. A trial has 60
updates of 32 answers, is scored four times, is pruned by the median, and counts with its best score. Times
are CPU times of whole processes.
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from commands import read_rows, write_rows
from grpo_jobs import JOBS

TABLE = Path(__file__).with_suffix(".jsonl")
TRIALS, UPDATES, SCORES = 10, 60, 4
CENTRE = {"batch_size": 4, "group_size": 8, "temperature": 1.0, "kl_weight": 0.2, "lora_rank": 64}
CHOICES = {
    "centre": {},
    "rate*3": {"rate": 3},
    "rate/3": {"rate": 1 / 3},
    "group4": {"rate": 1, "group_size": 4, "batch_size": 8},
    "group16": {"rate": 1, "group_size": 16, "batch_size": 2},
    "cold": {"temperature": 0.7},
    "hot": {"temperature": 1.3},
    "kl0": {"kl_weight": 0.0},
    "kl0.05": {"kl_weight": 0.05},
    "rank16": {"lora_rank": 16},
}


def prepared(name, data, work):
    """The keys of the job's study."""
    import tunestream

    job, folder = JOBS[name], work / name
    (splits, start), model = job.rows(data), job.model
    folder.mkdir(parents=True, exist_ok=True)
    files = {split: str(write_rows(folder / f"{split}.jsonl", rows)) for split, rows in splits.items()}
    if start:
        model = str(folder / "start" / "best")
        train = {"method": "full", "length": "1 epoch", "learning_rate": 1e-4}
        study = {"model": job.model, "data": str(write_rows(folder / "start.jsonl", start)), "train": train}
        if not os.path.exists(model):
            tunestream.run(study | {"budget": "1x", "out": str(folder / "start")}, progress=False)
    keys = {"model": model, "reward": list(job.rewards), "metric": {"max_new_tokens": job.max_new_tokens}}
    return files | keys | {"budget": job.budget}


def ours(study):
    import tunestream

    with tempfile.TemporaryDirectory() as out:
        os.environ["TUNESTREAM_CACHE"] = f"{out}/cache"
        result = tunestream.run(study | {"out": f"{out}/study"}, progress=False)
    best = result.trials[result.best.trial]
    return {
        "base": round(result.base.test, 3),
        "default": round(result.default.test, 3),
        "validation": round(result.best.validation, 3),
        "test": round(result.best.test, 3),
        "trials": len(result.trials),
        "tokens": result.tokens,
        "rate": best.params["learning_rate"],
        "curve": [[step, round(value, 3)] for step, value in best.curve],
    }


class Peer:
    """It gets the chat template that a study would save, and the same greedy scoring."""

    def __init__(self, study):
        import torch
        from datasets import Dataset

        from tunestream.config.load import load_study
        from tunestream.text.tokenising import Encoder
        from tunestream.train.tokenizer import load_tokenizer

        torch.set_flush_denormal(True)
        self.study, self.most = study, study["metric"]["max_new_tokens"]
        self.tokenizer = Encoder(load_tokenizer(load_study(study))).tokenizer
        self.tokenizer.pad_token, self.tokenizer.padding_side = self.tokenizer.eos_token, "left"
        self.rows = Dataset.from_list(read_rows(study["data"]))

    def trainer(self, peft_config=None, **settings):
        import transformers
        from trl import GRPOConfig, GRPOTrainer

        # Its defaults of bfloat16 and checkpointing would only slow it down here.
        plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
        quiet = {"report_to": "none", "save_strategy": "no", "output_dir": tempfile.gettempdir()}
        trainer = GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(self.study["model"], dtype="float32"),
            reward_funcs=self.study["reward"],
            args=GRPOConfig(max_completion_length=self.most, **plain, **quiet, **settings),
            train_dataset=self.rows,
            processing_class=self.tokenizer,
            peft_config=peft_config,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def score(self, model, split):
        rows, tokenizer, was_training = read_rows(self.study[split]), self.tokenizer, model.training
        inputs = tokenizer.apply_chat_template(
            [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ends = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
        ids = model.eval().generate(
            **inputs, max_new_tokens=self.most, do_sample=False, use_cache=True, **ends
        )
        model.train(was_training)
        texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        given = {
            "completions": [[{"content": text}] for text in texts],
            "answer": [r["answer"] for r in rows],
        }
        return round(sum(sum(reward(**given)) for reward in self.study["reward"]) / len(rows), 3)


def trl_defaults(study):
    trainer = (peer := Peer(study)).trainer()
    trainer.train()
    return {split: peer.score(trainer.model, split) for split in ("validation", "test")}


def trl_with_optuna(study):
    import copy

    import optuna
    import transformers
    from peft import LoraConfig

    peer, best, log = Peer(study), {"validation": -1.0}, []

    def objective(trial):
        size, scores = trial.suggest_categorical("num_generations", [4, 8, 16]), []
        trainer = peer.trainer(
            LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
            learning_rate=trial.suggest_float("learning_rate", 1e-5, 3e-3, log=True),
            temperature=trial.suggest_float("temperature", 0.7, 1.3),
            beta=trial.suggest_categorical("beta", [0.0, 0.01, 0.04]),
            num_generations=size,
            per_device_train_batch_size=32,
            max_steps=UPDATES,
        )

        class Scoring(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if state.global_step % (UPDATES // SCORES) == 0:
                    scores.append(peer.score(trainer.model, "validation"))
                    if scores[-1] > best["validation"]:
                        best.update(validation=scores[-1], model=copy.deepcopy(trainer.model), **trial.params)
                        log.append([round(time.process_time()), scores[-1]])
                    trial.report(scores[-1], len(scores))
                    # With a full reward there is nothing left to find.
                    control.should_training_stop = trial.should_prune() or scores[-1] == 1

        trainer.add_callback(Scoring())
        trainer.train()
        print(trial.params, scores, round(time.process_time()), flush=True)
        if best["validation"] == 1:
            trial.study.stop()
        if len(scores) < SCORES and scores[-1] < 1:
            raise optuna.TrialPruned
        return max(scores)

    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=5)
    search = optuna.create_study(direction="maximize", sampler=sampler, pruner=optuna.pruners.MedianPruner(2))
    search.optimize(objective, n_trials=TRIALS)
    return {"test": peer.score(best.pop("model"), "test"), **best, "trials": len(search.trials), "log": log}


def keep(**found):
    print(json.dumps(found), flush=True)
    with TABLE.open("a") as file:
        file.write(json.dumps(found) + "\n")


def race(name, study, sides):
    from tasks import alone

    for side in (ours, trl_defaults, trl_with_optuna):
        if not sides or side.__name__ in sides:
            keep(job=name, side=side.__name__, **alone(side, study))


def record(name, study, wanted):
    """A name, or `name@seed`. Each choice of a group's size generates as many answers in as many updates."""
    for choice, _, seed in (each.partition("@") for each in wanted):
        train = {"keep": "last"} | CENTRE | CHOICES[choice]
        train["length"] = f"{JOBS[name].epochs * 8 / train['group_size']:g} epochs"
        if factor := train.pop("rate", None):
            centres = (row for row in read_rows(TABLE) if (row["job"], row.get("choice")) == (name, "centre"))
            train["learning_rate"] = float(f"{factor * next(centres)['rate']:.2g}")
        found = ours(study | {"train": train, "budget": "1x", "seed": int(seed or 0)})
        kept = {key: found[key] for key in ("base", "validation", "test", "rate")}
        keep(job=name, choice=choice, seed=int(seed or 0), **kept)


def show():
    """A run's score is the mean reward of its validation and test prompts, since neither chose anything."""
    import pandas as pd

    rows = pd.DataFrame(read_rows(TABLE))
    runs = rows.dropna(subset="choice").assign(score=lambda r: (64 * r.validation + 136 * r.test) / 200)
    print(runs.pivot_table("score", "choice", "job", ["mean", "std"], sort=False).round(2).to_string())
    print(*(row for row in read_rows(TABLE) if "side" in row), sep="\n")


def low_ids(completion_ids, **_):
    return [sum(100 <= token < 200 for token in ids) / len(ids) for ids in completion_ids]


def small_study(model, device, tiny=False):
    """For gpu_check.py. Even a model with random weights learns to prefer a quarter of its few tokens."""
    import tunestream

    with tempfile.TemporaryDirectory() as folder:
        rng = random.Random(0)
        rows = [{"prompt": f"Say a number near {rng.random():.6f}."} for _ in range(200)]
        study = {
            "model": str(model),
            "device": device,
            "data": str(write_rows(Path(folder, "prompts.jsonl"), rows)),
            "reward": low_ids,
            "metric": {"max_new_tokens": 4 if tiny else 16},
            "train": {"kl_weight": 0.01, "learning_rate": 0.003 if tiny else 3e-4, "output_layer_rate": 1.0},
            "budget": "1x",
            "out": f"{folder}/study",
        }
        result = tunestream.run(study, progress=False)
    history = result.trials[result.best.trial].history
    first, last = (sum(point["reward"] for point in part) / 4 for part in (history[:4], history[-4:]))
    assert last > first + 0.05, f"The reward of sampled answers went from {first:.2f} to {last:.2f}."
    return {
        "first reward": first,
        "last reward": last,
        "generated tokens a second": round(result.tokens / result.train_seconds),
    }


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    if not sys.argv[1:]:
        show()
    for wanted in sys.argv[4:]:
        job, _, options = wanted.partition(":")
        keys = prepared(job, Path(sys.argv[2]), Path(sys.argv[3]).absolute())
        {"race": race, "record": record}[sys.argv[1]](job, keys, [*filter(None, options.split(","))])
