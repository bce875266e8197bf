"""Check training on this machine's GPU, and time it beside transformers, peft and TRL. It needs no network.

usage: gpu_check.py [--tiny] [PART ...]

The parts are tests, study, memory, passes, ranks, rewards, speed and search; the default is all of them. The
model has random weights, in the shape of Llama 3.2 1B. The extra part 8B times the shape of Llama 3.1 8B.
With --tiny the model is small enough for a CPU. Each part runs in a process of its own, on an empty device.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from gpu_speed import BATCH, alone, check_search, check_speed, clock, device, examples_of, load

TESTS = Path(__file__).parent.parent / "tests"
sys.path[:0] = [str(TESTS), str(TESTS.parent / "src")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[1], os.environ.get("PYTHONPATH")]))
os.environ["HF_HUB_OFFLINE"] = "1"

KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "1B": dict(zip(KEYS, (2048, 8192, 16, 32, 8), strict=True), vocab_size=128256, tie_word_embeddings=True),
    "8B": dict(
        zip(KEYS, (4096, 14336, 32, 32, 8), strict=True), vocab_size=128256, tie_word_embeddings=False
    ),
}
TINY = dict(zip(KEYS, (64, 4096, 2, 4, 2), strict=True), vocab_size=384)
PARTS = ("tests", "study", "memory", "passes", "ranks", "rewards", "speed", "search")


def gpus():
    import torch

    return torch.cuda.device_count()


def save_model(folder, shape):
    """False if the device has no room to train it."""
    import torch
    from tiny import tiny_tokenizer
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(**shape, bos_token_id=0, eos_token_id=2)
    with torch.device("meta"):
        size = 2 * AutoModelForCausalLM.from_config(config).num_parameters()
    if device() == "cuda" and 1.4 * size > torch.cuda.mem_get_info()[0]:
        return False
    torch.manual_seed(0)
    with torch.device(device()):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return True


def check_tests():
    files = [
        TESTS / "train" / f"test_{name}.py"
        for name in ("gradients", "packing", "devices", "shared_pass", "experts")
    ]
    chosen = "cuda" if alone(device) == "cuda" else "whole_pack"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", chosen, *files]
    subprocess.run(command, check=True, cwd=TESTS.parent)


def check_study(model, scratch):
    """A study that is interrupted, resumed and merged gives the loss that it reports."""
    import torch
    from tiny import colour_rows, write_jsonl
    from training import padded
    from transformers import AutoModelForCausalLM

    import tunestream
    from tunestream.cli import main
    from tunestream.config.load import load_study
    from tunestream.finetune.objective import FineTuning
    from tunestream.report.inspection import Inspection

    data, out = write_jsonl(scratch / "rows.jsonl", colour_rows(200)), scratch / "study"
    study = {"model": model, "data": data, "budget": "2x", "out": out, "train": {"batch_size": 8}}
    train, starts = FineTuning.__call__, []

    def interrupted_once(objective, trial):
        starts.append(trial.start)
        if len(starts) == 2:
            raise KeyboardInterrupt
        return train(objective, trial)

    FineTuning.__call__ = interrupted_once
    try:
        tunestream.run(study, progress=False)
    except KeyboardInterrupt:
        result = tunestream.run(study, progress=False)
    assert any(starts), "no trial went on from a pause"
    assert result.best.test < result.base.test and main(["export", str(out), "--merge"]) == 0
    with Inspection(load_study(study)) as inspection:
        examples = [e.tokens for found in inspection.corpus.held_out("test").values() for e in found]
    merged = AutoModelForCausalLM.from_pretrained(out / "merged", use_kernels=False).to(device())
    with torch.no_grad():
        loss = merged(**{key: value.to(device()) for key, value in padded(examples).items()}).loss.item()
    assert abs(loss - result.best.test) < 0.02 + 0.02 * loss, (loss, result.best.test)
    setup = result.setup
    print(f"study: {setup.device}, {setup.dtype}, test loss {result.best.test:.3f}, merged {loss:.3f}")


def check_memory(model):
    """The process may take half of what a batch needs, so that the allocator really fails."""
    import psutil
    import torch

    from tunestream.tasks.sft import Supervised
    from tunestream.train.loop import accumulate_gradient
    from tunestream.train.memory import saved_bytes
    from tunestream.train.microbatch import MicroBatching

    base, weights = load(model, "bfloat16" if device() == "cuda" else "float32")
    batch = examples_of(32, 384, 1024)
    room = saved_bytes(base, 256) // 256 * sum(map(len, batch)) // 2
    whole = MicroBatching(10**6)
    with weights:
        expected = accumulate_gradient(Supervised(base), weights, batch, MicroBatching(1024)).item()
        if device() == "cuda":
            torch.cuda.empty_cache()
            share = (torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction(min(1.0, share))
        else:
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + room, -1))
        loss = whole.fitting(
            batch, lambda: accumulate_gradient(Supervised(base), weights, batch, whole).item()
        )
    assert whole.tokens < 10**6 and abs(loss - expected) < 0.01 * expected, (whole, loss, expected)
    print(f"memory: ran out, and recovered with {whole}")


def sentences(count, words):
    """Rows of unlike lengths, whose answers can be learned: each repeats its prompt's words in capitals."""
    rng = random.Random(0)
    known = ["".join(rng.choices("aeioulmnrst", k=4)) for _ in range(50)]
    prompts = (" ".join(rng.choices(known, k=rng.randint(words // 3, words))) for _ in range(count))
    return [
        {"prompt": f"{number}: {text}", "completion": text.upper()} for number, text in enumerate(prompts)
    ]


def check_passes(study, tiny):
    """The first rung of eight trials: 15% of an epoch of 1,000 rows."""
    import passes

    trials = 3 if tiny else 8
    found = passes.compare(study, trials, updates=3 if tiny else 19, rounds=1)
    assert found[-1] < 0.02, found
    passes.report(trials, *found)


def check_ranks(study):
    """Replicas and shards follow one process's losses."""
    from tunestream.config.load import load_study
    from tunestream.finetune.preparation import open_context, prepare
    from tunestream.store.folder import StudyFolder

    ways = {"one process": {}, "replicas": {"shard": False}, "shards": {"shard": True}}
    losses = {}
    for name, keys in ways.items():
        own = load_study(
            study | {"device": device(), "gpus_per_trial": 1 + len(keys), "trials_per_pass": 1} | keys
        )
        with StudyFolder(None) as folder, closing(open_context(own, folder)) as context:
            params = prepare(context, folder, timed=False).plan.space.default()
            with context.training(params, 10**9, seed=0) as (run, _):
                updates = run.updates_until(10**9)
                next(updates)
                began, before = clock(), run.tokens
                for _ in range(6):
                    next(updates)
                speed, losses[name] = (
                    (run.tokens - before) / (clock() - began),
                    context.assess(run.weights)["value"],
                )
            context.unload()
        assert abs(losses[name] / losses["one process"] - 1) < 0.02, losses
        print(f"ranks: {name}, {speed:,.0f} tokens/s, loss {losses[name]:.4f}")


def check_rewards(model, shape, tiny):
    """The model samples only tokens that the tokenizer has."""
    import grpo

    save_model(model, shape | {"vocab_size": TINY["vocab_size"], "tie_word_embeddings": False})
    print("rewards:", ", ".join(f"{k} {v:.6g}" for k, v in grpo.small_study(model, device(), tiny).items()))


def run_parts(parts, model, scratch, shape, tiny):
    from tiny import write_jsonl

    rows = write_jsonl(scratch / "sentences.jsonl", sentences(*((60, 6) if tiny else (500, 30))))
    study = {"model": model, "data": str(rows), "train": {"batch_size": BATCH}}
    race = study | {"out": str(scratch / "search"), "budget": "2x" if tiny else "10x"}
    checks = {
        "study": partial(alone, check_study, model, scratch),
        "memory": partial(alone, check_memory, model),
        "passes": partial(alone, check_passes, study, tiny),
        "ranks": partial(alone, check_ranks, study),
        "rewards": partial(alone, check_rewards, scratch / "policy", shape, tiny),
        "speed": partial(check_speed, "tiny" if tiny else "1B", model, shape, 32 if tiny else 1024),
        "search": partial(check_search, race, 2 if tiny else 10),
    }
    for part in (part for part in checks if part in parts):
        if part == "ranks" and not tiny and alone(gpus) < 2:
            print("ranks: skipped, since it takes two GPUs")
        elif part == "search" and not all(map(find_spec, ("trl", "optuna"))):
            print("search: skipped, since TRL is not installed")
        else:
            checks[part]()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--tiny", action="store_true")
    options, began = parser.parse_args(), time.monotonic()
    parts = options.parts or PARTS
    if unknown := set(parts) - {*PARTS, "8B"}:
        parser.error(f"no part is called {min(unknown)}")
    if not options.tiny and alone(device) != "cuda":
        parser.error("PyTorch finds no GPU. Add --tiny to try the checks on the CPU.")
    if "tests" in parts:
        check_tests()
    for name in ["1B"] * bool(set(parts) - {"tests", "8B"}) + ["8B"] * ("8B" in parts):
        with tempfile.TemporaryDirectory() as folder:
            scratch, shape = Path(folder), TINY if options.tiny else SHAPES[name]
            os.environ["TUNESTREAM_CACHE"], model = str(scratch / "cache"), str(scratch / "model")
            if not any(distributions(name="tunestream")):  # A study stores the version. A checkout has none.
                (scratch / "tunestream-0.dist-info").mkdir()
                (scratch / "tunestream-0.dist-info/METADATA").write_text("Name: tunestream\nVersion: 0\n")
                sys.path.append(folder)
            if not alone(save_model, model, shape):
                parser.error(f"The GPU has no room for a model of {name}.")
            if name == "8B":
                check_speed(name, model, shape, 1024)
            else:
                run_parts(parts, model, scratch, shape, options.tiny)
    print(f"All passed in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
