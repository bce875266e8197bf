"""Tokens a second and peak memory of our loop against TRL and Trainer, on the same token ids.

usage: training.py TASK MODEL DATA [--examples N] [--batch-size N] [--rounds N] [--micro-batch N]

Each side trains LoRA of rank 16 on all linear layers, in float32, for one pass, in a process of its own
and after a warm-up. The peer runs in several set-ups, and the fastest counts. Linux only.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

BY_LENGTH = {"train_sampling_strategy": "group_by_length"}


def peer_setups(task, batch_size):
    if task == "classify":
        return [{"micro_batch": batch_size}, *({"micro_batch": batch_size // n, **BY_LENGTH} for n in (1, 2))]
    if task == "dpo":
        return [{"micro_batch": n} for n in (1, 2, 4, 8)]
    padded = [{"micro_batch": n, **BY_LENGTH} for n in (2, 4, 8)]
    return [{"micro_batch": 1}, *padded, {"micro_batch": 4, "padding_free": True}]


def peak_gigabytes():
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    return int(line.split()[1]) * 1024 / 1e9


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_peer_process(function, *arguments):
    """With OpenMP's own spin. Unpickling our examples imports tunestream, which would shorten it."""
    with patch.dict(os.environ, GOMP_SPINCOUNT="300000"):
        return in_fresh_process(function, *arguments)


def ours(options):
    """Through the code that `run` uses, data loading included. It also returns the examples it trained on."""
    from tunestream.config.load import load_study
    from tunestream.finetune.preparation import open_context, prepare
    from tunestream.store.folder import StudyFolder
    from tunestream.train.device import tuned_cpu

    study = load_study({"model": options.model, "data": options.data, "task": options.task, "device": "cpu"})
    params = {"learning_rate": 2e-4, "batch_size": options.batch_size, "lora_rank": 16}
    params |= {"weight_averaging": 0.0, "schedule": "linear"}
    with StudyFolder(None) as folder, tuned_cpu():
        context = prepare(open_context(study, folder), folder, timed=False).context
        examples = list(
            itertools.islice(context.corpus.training(context.corpus.default_shares()), options.examples)
        )
        if options.task == "dpo":  # Its reference, which the peer is spared too.
            with context.weights(params, seed=0) as weights:
                context.task.before_loss(examples, weights)
        for count in (options.batch_size, options.examples):
            tokens = sum(map(len, examples[:count]))
            with context.training(params, tokens, seed=0) as (run, _):
                began = time.perf_counter()
                list(run.updates_until(tokens))
                seconds = time.perf_counter() - began
            assert run.tokens == tokens and not run.diverged
        memory = peak_gigabytes()
        return (
            tokens / seconds,
            memory,
            examples,
            context.task.setup().get("labels", []),
            limit(context.base, examples),
        )


def limit(network, examples):
    """Tokens a second if the linear layers and the head took all the time, at the rate of a large product.

    It counts the forward and the backward product of each frozen weight for every input token, and of
    the head for every trained token. Adapters, attention and all else are free.
    """
    import torch

    a, b, times = torch.randn(1024, 1024), torch.randn(1024, 1024), []
    for _ in range(200):
        began = time.perf_counter()
        a @ b
        times.append(time.perf_counter() - began)
    rate, tokens = 2 * 1024**3 / statistics.median(times), sum(map(len, examples))
    trained = sum(side.trained.sum() for e in examples for side in (e.tokens, e.rejected) if side)
    head = network.head.linear.weight.numel() * trained / tokens if hasattr(network, "head") else 0
    return rate / (4 * (sum(layer.weight.numel() for layer in network.targets.values()) + head)), rate


def peer(options, examples, labels, setup):
    import gc

    import peers

    peers.tune_process()
    make, extra = getattr(peers, options.task), {"labels": labels} if labels else {}
    for count in (setup["micro_batch"], len(examples)):
        seconds = peers.seconds_to_train(
            make(options.model, examples[:count], options.batch_size, **setup, **extra)
        )
        gc.collect()
    return sum(map(len, examples)) / seconds, peak_gigabytes()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["sft", "dpo", "classify"])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--examples", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=1, help="further turns of ours and the fastest peer")
    parser.add_argument("--micro-batch", type=int, help="try the peer at this size only")
    options = parser.parse_args()

    speed, memory, examples, labels, (most, rate) = in_fresh_process(ours, options)
    print(f"{options.task}, {options.model}: {len(examples)} examples, {sum(map(len, examples)):,} tokens")
    print(f"  ours {speed:8,.0f} tokens/s {memory:5.2f} GB", flush=True)
    tried = []
    for setup in peer_setups(options.task, options.batch_size):
        if options.micro_batch not in (None, setup["micro_batch"]):
            continue
        tried.append((*in_peer_process(peer, options, examples, labels, setup), setup))
        print("  peer {:8,.0f} tokens/s {:5.2f} GB  {}".format(*tried[-1]), flush=True)
    peer_speed, peer_memory, setup = max(tried, key=lambda found: found[0])
    for _ in range(options.rounds):
        speed = max(speed, in_fresh_process(ours, options)[0])
        peer_speed = max(peer_speed, in_peer_process(peer, options, examples, labels, setup)[0])
    print(f"best of {options.rounds + 1}: ours {speed:,.0f}, peer {peer_speed:,.0f} tokens/s")
    print(f"{speed / peer_speed:.2f} times the peer's speed, in {memory / peer_memory:.0%} of its memory")
    print(f"{speed / most:.0%} of the limit of {most:,.0f} tokens/s at {rate / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
