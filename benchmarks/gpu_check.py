"""Check training on this machine's GPU, and time it beside transformers with peft. It needs no network.

usage: gpu_check.py [--tiny] [PART ...]      the parts are tests, study, memory and speed; the default is all

The models have random weights, in the shapes of Llama 3.2 1B and Llama 3.1 8B. With --tiny they are small
enough for a CPU. Each part runs in a process of its own, so that each starts with an empty device.
"""

import argparse
import multiprocessing
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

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
TINY = {"tiny": dict(zip(KEYS, (64, 4096, 2, 4, 2), strict=True), vocab_size=384)}
PARTS = ("tests", "study", "memory", "speed")
BATCH, UPDATES, WARM_UP, RANK = 16, 8, 2, 16


def device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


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
    files = [TESTS / "train" / f"test_{name}.py" for name in ("gradients", "packing", "devices")]
    chosen = "cuda" if alone(device) == "cuda" else "16_bits or whole_pack"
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

    if not any(distributions(name="tunestream")):  # A study stores the version, and a checkout has none.
        (scratch / "tunestream-0.dist-info").mkdir()
        (scratch / "tunestream-0.dist-info/METADATA").write_text("Name: tunestream\nVersion: 0\n")
        sys.path.append(str(scratch))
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


def examples_of(count, vocabulary, longest):
    """Of unlike lengths, with the first third as the prompt."""
    import numpy as np

    from tunestream.text.examples import Example, Tokens

    rng, lengths = np.random.default_rng(0), random.Random(0)
    sizes = [round(longest * 8 ** -lengths.random()) for _ in range(count)]
    return [
        Example("rows", Tokens(rng.integers(3, vocabulary, n, np.int32), np.arange(n) >= n // 3), index)
        for index, n in enumerate(sizes)
    ]


def load(model, dtype="bfloat16"):
    from training import network_for

    from tunestream.config.hyperparameters import Hyperparameters
    from tunestream.train.weights import Weights

    base = network_for(model, device=device(), dtype=dtype, max_length=1024)
    assert base.forward.is_packed and base.head, "the packed forward pass failed its probe"
    return base, Weights(base, Hyperparameters(learning_rate=2e-4, batch_size=BATCH, lora_rank=RANK), seed=0)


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


def clock():
    import torch

    if device() == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(update, examples):
    """Tokens a second after a warm-up, and the peak memory in GB."""
    import torch

    for start in range(0, len(examples), BATCH):
        if start == WARM_UP * BATCH:
            began = clock()
        update(examples[start : start + BATCH])
    rate = sum(map(len, examples[WARM_UP * BATCH :])) / (clock() - began)
    on_cpu = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return rate, (torch.cuda.max_memory_allocated() if device() == "cuda" else on_cpu) / 1e9


def our_speed(model, examples):
    """Also the operations a token, of the frozen weights' forward and backward products."""
    from training import Cycle

    from tunestream.tasks.sft import Supervised
    from tunestream.train.device import free_memory
    from tunestream.train.loop import Run
    from tunestream.train.memory import Footprint

    base, weights = load(model)
    micro = Footprint.of(base, RANK, 3).micro_batching(free_memory(base.device), 1024, device() == "cpu")
    with weights:
        updates = Run(Supervised(base), weights, Cycle(examples), micro, length=2**40, seed=0).updates_until(
            2**40
        )
        found = timed(lambda _: next(updates), examples)
    trained = sum(example.tokens.trained.sum() for example in examples) / sum(map(len, examples))
    frozen = sum(layer.weight.numel() for layer in base.targets.values())
    return found, 4 * (frozen + trained * base.head.linear.weight.numel())


def peer_speed(model, examples):
    """Padded and padding-free, each at the fastest of the micro-batch sizes that fit."""
    import torch
    from peft import LoraConfig, get_peft_model
    from training import padded
    from transformers import AutoModelForCausalLM, DataCollatorWithFlattening
    from transformers.utils import is_flash_attn_2_available

    attention = "flash_attention_2" if is_flash_attn_2_available() else "sdpa"
    options = {
        "dtype": torch.bfloat16,
        "use_cache": False,
        "attn_implementation": attention,
        "use_kernels": False,
    }
    base = AutoModelForCausalLM.from_pretrained(model, **options).to(device())
    lora = LoraConfig("CAUSAL_LM", r=RANK, lora_alpha=32, target_modules="all-linear")
    adapted = get_peft_model(base, lora).train()
    trained = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True)

    def flattened(part):
        rows = [{"input_ids": t.ids.tolist(), "labels": t.labels().tolist()} for t in part]
        return DataCollatorWithFlattening()(rows)

    def speed(collate, size):
        def update(batch):
            batch = sorted((example.tokens for example in batch), key=len)
            for start in range(0, BATCH, size):
                inputs = {
                    key: value.to(device()) for key, value in collate(batch[start : start + size]).items()
                }
                with torch.autocast(device(), torch.bfloat16):
                    loss = adapted(**inputs).loss
                (loss * size / BATCH).backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()

        if device() == "cuda":
            torch.cuda.reset_peak_memory_stats()
        try:
            return timed(update, examples)
        except torch.OutOfMemoryError:
            return 0.0, 0.0

    sizes = (2, 4, 8, 16) if device() == "cuda" else (8,)
    ways = {f"padded, {attention}": padded, f"padding-free, {attention}": flattened}
    return {name: max(speed(collate, size) for size in sizes) for name, collate in ways.items()}


def matrix_rate():
    import torch

    side = 8192 if device() == "cuda" else 256
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device())
    for _ in range(2):  # The first round warms up.
        began = clock()
        for _ in range(20):
            matrix @ matrix
    return 20 * 2 * side**3 / (clock() - began)


def check_speed(name, model, shape):
    longest = 1024 if name in SHAPES else 32
    examples = examples_of(BATCH * (WARM_UP + UPDATES), shape["vocab_size"], longest)
    (ours, operations), (peers, rate) = (
        alone(our_speed, model, examples),
        alone(peer_and_rate, model, examples),
    )
    print(f"speed at {name}, in bfloat16, where a large product reaches {rate / 1e12:.2f} TFLOP/s:")
    for side, (speed, memory) in ({"tunestream": ours} | peers).items():
        figures = (
            f"{speed:9,.0f} tokens/s {memory:5.1f} GB {speed * operations / rate:4.0%} of the matrix rate"
        )
        print(f"  {side:32}", f"{figures}, ours is {ours[0] / speed:.2f} times" if speed else "out of memory")


def peer_and_rate(model, examples):
    rate = matrix_rate()
    return peer_speed(model, examples), rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--tiny", action="store_true")
    options, began = parser.parse_args(), time.monotonic()
    parts = options.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)}")
    if not options.tiny and alone(device) != "cuda":
        parser.error("PyTorch finds no GPU. Add --tiny to try the checks on the CPU.")
    if "tests" in parts:
        check_tests()
    for number, (name, shape) in enumerate((TINY if options.tiny else SHAPES).items()):
        with tempfile.TemporaryDirectory() as scratch:
            model = os.path.join(scratch, "model")
            if (number and "speed" not in parts) or not alone(save_model, model, shape):
                print(f"{name}: skipped, since it isn't needed or doesn't fit")
                continue
            os.environ["TUNESTREAM_CACHE"] = os.path.join(scratch, "cache")
            if "study" in parts and not number:
                alone(check_study, model, Path(scratch))
            if "memory" in parts and not number:
                alone(check_memory, model)
            if "speed" in parts:
                check_speed(name, model, shape)
    print(f"All passed in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
