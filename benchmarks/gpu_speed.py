"""For gpu_check.py: a trial beside transformers with peft, and a search beside TRL with Optuna."""

import multiprocessing
import random
import resource
import time
from concurrent.futures import ProcessPoolExecutor

BATCH, UPDATES, WARM_UP, RANK = 8, 12, 2, 64
"""The batch and the rank are the default's."""


def device():
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def alone(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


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

    sizes = (2, 4, 8) if device() == "cuda" else (8,)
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


def check_speed(name, model, shape, longest):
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


def our_search(study):
    """The test loss, the seconds, and the examples of each split."""
    import tunestream
    from tunestream.config.load import load_study
    from tunestream.report.inspection import Inspection

    began = time.monotonic()
    result = tunestream.run(study, progress=False)
    seconds, splits = time.monotonic() - began, {"train": [], "validation": [], "test": []}
    with Inspection(load_study(study)) as inspection:
        for _, split, example in inspection.corpus.in_file_order(10**6):
            splits[split].append(example)
    return result.best.test, seconds, splits


def peer_search(model, splits, trials):
    """TPE chooses the rate. A trial is scored after each third of an epoch, and pruned by the median."""
    import optuna
    import peers
    import torch
    from transformers import PrinterCallback, TrainerCallback

    peers.tune_process()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    began, on_gpu = time.monotonic(), device() == "cuda"
    validation, test = (peers.labelled_tokens(splits[name]) for name in ("validation", "test"))

    def objective(trial):
        class Pruning(TrainerCallback):
            def on_evaluate(self, _, state, control, metrics, **__):
                if "eval_loss" in metrics:
                    trial.report(metrics["eval_loss"], state.global_step)
                    if trial.should_prune():
                        raise optuna.TrialPruned

        options = {"use_cpu": not on_gpu, "bf16": on_gpu, "per_device_eval_batch_size": 32}
        options |= {"learning_rate": trial.suggest_float("rate", 3e-5, 3e-3, log=True), "eval_steps": 1 / 3}
        dtype = torch.bfloat16 if on_gpu else torch.float32
        trainer = peers.sft(
            model, splits["train"], BATCH, BATCH, dtype, validation, eval_strategy="steps", **options
        )
        trainer.pop_callback(PrinterCallback)
        trainer.add_callback(Pruning())
        trainer.train()
        trainer.pop_callback(Pruning)
        if (loss := trainer.evaluate()["eval_loss"]) < min(found, default=torch.inf):
            found[loss] = trainer.evaluate(test)["eval_loss"]
        return loss

    found, pruner = {}, optuna.pruners.MedianPruner(n_startup_trials=3)
    optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4), pruner=pruner
    ).optimize(objective, trials)
    return found[min(found)], time.monotonic() - began


def check_search(study, trials):
    ours, seconds, splits = alone(our_search, study)
    theirs, their_seconds = alone(peer_search, study["model"], splits, trials)
    print(
        f"search: test loss {ours:.3f} in {seconds:.0f} s;",
        f"TRL with Optuna, {theirs:.3f} in {their_seconds:.0f} s",
    )
