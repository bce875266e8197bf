"""Trials that share passes, against the same trials one after another.

usage: passes.py MODEL DATA [KEY=VALUE ...]      such as trials=4 batch_size=2 updates=10 lora_rank=16
       passes.py operations                      what an update of a narrow model of 28 layers launches
       passes.py padding MODEL DATA              a trial's time if its model could not be packed

Each trial has its own rate and order of data, and otherwise the default's values. The two ways alternate,
and each counts with its fastest round. On a CPU the clock is the process's own.
"""

import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tunestream.config.load import load_study
from tunestream.finetune.preparation import open_context, prepare
from tunestream.store.folder import StudyFolder
from tunestream.train.device import tuned_cpu
from tunestream.train.forward import plain_forward
from tunestream.workers.turns import Turns


def clock(device):
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def start(prepared, turns, number, updates, values, losses):
    def trial():
        params = prepared.plan.space.default() | values
        params["learning_rate"] *= 0.8**number
        with prepared.context.training(params, 10**9, seed=number) as (run, _):
            for _ in zip(range(updates), run.updates_until(10**9), strict=False):
                pass
            losses[number] = run.history.points(1)[0][1]["loss"], run.tokens

    turns.start(trial, takes_turns=True)


def compare(study, trials=4, updates=10, rounds=2, **values):
    """The seconds in turn and together, the tokens, and the largest relative difference in the last loss."""
    study = load_study(study | {"trials_per_pass": trials})
    with StudyFolder(None) as folder, closing(open_context(study, folder)) as context, tuned_cpu():
        prepared, seconds, losses = prepare(context, folder, timed=False), ([], []), ({}, {})
        assert context.choices.trials_per_pass == trials
        for count in (1, *[updates] * rounds):
            for together in (0, 1):
                turns, began = Turns(), clock(context.base.device)
                for number in range(trials):
                    start(prepared, turns, number, count, values, losses[together])
                    while turns and (not together or number == trials - 1):
                        turns.round()
                seconds[together].append(clock(context.base.device) - began)
    difference = max(abs(losses[1][number][0] / loss - 1) for number, (loss, _) in losses[0].items())
    return *(min(each[1:]) for each in seconds), sum(tokens for _, tokens in losses[0].values()), difference


def report(trials, alone, together, tokens, difference):
    print(
        f"passes: {trials} trials, {tokens:,} tokens: {alone:.1f} s in turn, {together:.1f} s together, "
        f"{alone / together:.2f} times the speed. Their losses differ by up to {difference:.0e}."
    )


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*arguments, **keywords or {})


def operations():
    """In bfloat16, which leaves out the CPU's kernels, and with one attention call a layer as on a GPU."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny import colour_rows, save_tiny_model, write_jsonl

    with tempfile.TemporaryDirectory() as scratch, StudyFolder(None) as folder:
        model = save_tiny_model(Path(scratch, "model"), "qwen3", num_hidden_layers=28)
        study = {"model": model, "data": write_jsonl(Path(scratch, "rows.jsonl"), colour_rows(200))}
        study |= {"device": "cpu", "trials_per_pass": 8, "train": {"dtype": "bfloat16"}}
        prepared = prepare(open_context(load_study(study), folder), folder, timed=False)
        prepared.context.base.forward._span_tokens = prepared.context.micro.tokens = 10**6
        for trials in (1, 8):
            turns = Turns()
            for number in range(trials):
                start(prepared, turns, number, 9, {"batch_size": 1, "lora_rank": 8}, {})
            turns.round()
            turns.round()
            with Operations() as counted:
                turns.round()
            turns.close()
            print(
                f"{trials} in a pass: {counted.counts.total():,} operations,",
                counted.counts["_to_copy"],
                "casts",
            )


def padding(model, data, updates=6):
    study = load_study({"model": model, "data": data, "train": {"batch_size": 8}})
    with StudyFolder(None) as folder, closing(open_context(study, folder)) as context, tuned_cpu():
        prepared, base, seconds = prepare(context, folder, timed=False), context.base, {}
        padded, priced = plain_forward(base.model, True), context.micro.pass_tokens
        ways = {"packed": (base.forward, priced), "padded": (padded, 2**20), "by length": (padded, priced)}
        for name in 2 * [*ways]:
            (base.forward, context.micro.pass_tokens), turns, began = ways[name], Turns(), clock(base.device)
            start(prepared, turns, 0, updates, {}, {})
            while turns:
                turns.round()
            seconds[name] = clock(base.device) - began
    print(*(f"{name}: {each / seconds['packed']:.2f}" for name, each in seconds.items()), sep=", ")


if __name__ == "__main__":
    if sys.argv[1:] == ["operations"]:
        operations()
    elif sys.argv[1] == "padding":
        padding(*sys.argv[2:])
    else:
        given = {"trials": 4} | {key: int(value) for key, value in (each.split("=") for each in sys.argv[3:])}
        report(given["trials"], *compare({"model": sys.argv[1], "data": sys.argv[2]}, **given))
