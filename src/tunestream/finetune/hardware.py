"""What the device that trains has room for, and what pays on it. On Ray, a worker is asked."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunestream.config.defaults import Scale
from tunestream.errors import InputError, TunestreamError
from tunestream.finetune.context import TrainingContext
from tunestream.finetune.local_files import local_files
from tunestream.finetune.placement import worker_gpus
from tunestream.finetune.plan import Plan, budget_in_runs
from tunestream.workers import start_workers
from tunestream.workers.dispatch import Dispatcher
from tunestream.workers.messages import Job
from tunestream.workers.trial import Trial

if TYPE_CHECKING:
    from tunestream.train.base_model import BaseModel
    from tunestream.train.memory import Footprint

logger = logging.getLogger("tunestream")

_HOST_SECONDS = 3e-3
"""What launching one layer's forward and backward operations takes."""
_SHARED_PASS = 1.5
"""The host's time for a shared pass, against one trial's."""
_MOST_TRIALS = 8
"""At once. The search learns nothing from a trial that is still running."""
_LEAST_RUNS = 5
"""With a smaller budget, trials that run side by side end at a higher loss than those that take turns."""
_CPU_FLOPS, _DISK_BYTES = 1e11, 1e9
"""A second. They are assumed, not timed, so that a study on a CPU repeats exactly."""
_LEAST_PASS_TOKENS = 32
"""Reading the weights once more takes as long as multiplying them with so many tokens."""


@dataclass
class _Questions:
    """An objective that calls a function with the worker's own context."""

    context: TrainingContext

    def __call__(self, trial: Trial) -> float:
        function, arguments, self.context.choices = trial.params["question"]
        trial._records["answer"] = function(self.context, *arguments)
        return 0.0

    def files(self) -> list[Path]:
        return local_files(self.context.study)

    def relocate(self, mapping: dict[Path, Path]) -> None:
        self.context = self.context.relocated(mapping)


@contextmanager
def on_a_worker(context: TrainingContext) -> Iterator[Callable[..., Any]]:
    """Gives `ask(function, *arguments)`, which calls `function(context, *arguments)` where trials run."""
    study = context.study
    if study.ray in (None, "local"):
        yield lambda function, *arguments: function(context, *arguments)
        return
    with closing(start_workers(_Questions(context), 1, study.ray, gpus=worker_gpus(study))) as workers:

        def ask(function: Callable[..., Any], *arguments: Any) -> Any:
            job = Job(0, {"question": (function, arguments, context.choices)}, 0, 1, 1, is_check=True)
            if (outcome := Dispatcher(workers, None, lambda _: None).run_alone(job)).state == "failed":
                raise TunestreamError(f"A worker could not load and try the model:\n{outcome.cause}")
            return outcome.records["answer"]

        yield ask


def device_name(context: TrainingContext) -> str:
    """Devices of one name take the same plan."""
    from tunestream.train.device import kind_of

    study, device = context.study, context.base.device
    name = kind_of(device) + f", {_processes_per_device(context)} workers" * (device.type == "cuda")
    asked = study.trials_per_pass, study.gpus_per_trial, bool(context.base.shards)
    return name + f", {asked}" * (asked != ("auto", 1, False))


def model_scale(context: TrainingContext) -> Scale:
    from tunestream.train.memory import Footprint

    base = context.base
    footprint = Footprint.of(base, rank=1, copies=4)
    affordable = _free_memory(context, footprint.model) / 4 / (footprint.checkpoint + footprint.trained)
    settled = base.given.shape if base.given else {}
    embeddings = base.output_layer and base.model.get_input_embeddings().weight
    is_own = any(layer.weight is not embeddings for layer in base.output_layer.values())
    asked = context.study.train.output_layer_rate or "output_layer_rate" in context.study.search
    if asked and not base.output_layer and base.method != "full":
        raise InputError(
            "output_layer_rate: this model's output layer can't take an adapter, since it is quantised or "
            "the rows of new tokens are trained in it. Remove the key."
        )
    return Scale(
        base.method,
        base.width,
        base.weight_rms,
        affordable_rank=affordable,
        has_own_output_layer=is_own and not context.study.train.lora_targets,
        settled=settled,
    )


def batching(context: TrainingContext, chosen: Plan) -> tuple[list[int], dict[str, Any]]:
    """The trials of a pass with the price of a checkpoint in tokens, and the micro-batch."""
    from tunestream.train.forward import layers_of
    from tunestream.train.memory import Footprint
    from tunestream.train.microbatch import MicroBatching

    base, study, example = context.base, context.study, round(context.sizes.example_tokens)
    footprint, layers = Footprint.of(base, chosen.highest_rank, chosen.copies), layers_of(base.model)
    free, on_cpu = _free_memory(context, footprint.model), base.device.type == "cpu"
    token_seconds = 4 * sum(weight.numel() for weight in layers.parameters()) / _flops(base)
    pass_tokens = max(_LEAST_PASS_TOKENS, round(_HOST_SECONDS * len(layers) / token_seconds))
    batch = max(1, example * chosen.priors["batch_size"])
    trials = _trials_per_pass(context, chosen, footprint, free, pass_tokens / batch)
    shared = footprint.shared_by(trials)
    least = shared.peak(MicroBatching(1, checkpointing=True), example)
    if (lacking := least - footprint.model - free) > 0:
        fixes = {"full": "train.method=lora", "lora": "train.method=qlora", "qlora": "a lower lora_rank"}
        raise InputError(
            f"Training takes {least / 2**30:.3g} GB even for one example at a time, which is "
            f"{lacking / 2**30:.2g} GB more than a worker has.\n"
            f"Use {'a lower trials_per_pass, ' * (trials > 1)}{fixes[base.method]}, "
            f"{'a higher gpus_per_trial, ' * (base.method == 'lora' and not on_cpu)}"
            "a lower train.max_length, fewer workers or a smaller model."
        )
    micro, ranks = shared.micro_batching(free, longest_example(context), on_cpu), study.gpus_per_trial
    micro = replace(micro, tokens=ranks * micro.tokens, held=ranks * micro.held, pass_tokens=pass_tokens)
    # A checkpoint is written, and read again. Where the host is the limit, a token takes longer.
    tokens = 2 * footprint.checkpoint / _DISK_BYTES / (token_seconds * max(1, pass_tokens / batch))
    return [trials, round(tokens)], asdict(micro)


def _trials_per_pass(
    context: TrainingContext, chosen: Plan, footprint: "Footprint", free: int, host_share: float
) -> int:
    """`host_share` is the host's time for an update of the default, against the device's."""
    study, asked = context.study, context.study.trials_per_pass
    if asked != "auto":
        trials = asked
    elif context.base.device.type == "cpu" or study.ray or study.gpus_per_trial > 1 or context.loaded:
        trials = 1
    else:
        fitting, is_timed = free / 2 / footprint.trained / (chosen.copies + 3), study.budget.unit == "seconds"
        runs = math.inf if is_timed else budget_in_runs(study, context.sizes, chosen.length)
        trials = paying_trials(host_share, fitting, study.workers, runs)
    if trials > 1:
        with context.weights(chosen.priors, 0) as weights:
            if obstacle := context.shared_pass.obstacle(weights):
                level = logging.DEBUG if asked == "auto" else logging.WARNING
                logger.log(level, "Trials can't share a pass %s, so each runs by itself.", obstacle)
                return 1
    return trials


def paying_trials(host_share: float, fitting: float, workers: int, runs: float = math.inf) -> int:
    """As many as keep the device busy while the host launches their pass."""
    busy = math.ceil(_SHARED_PASS * host_share) if host_share >= _SHARED_PASS and runs >= _LEAST_RUNS else 1
    return max(1, min(busy, int(fitting), _MOST_TRIALS // workers))


def _flops(base: "BaseModel") -> float:
    import torch

    from tunestream.train.precision import TF32, float32_products

    if base.device.type == "cpu":
        return _CPU_FLOPS
    matrix = torch.randn(4096, 4096, dtype=base.dtype, device=base.device)
    with float32_products(TF32 if base.tf32 else None):
        for _ in range(2):  # The first round warms up.
            began = time.perf_counter()
            [matrix @ matrix for _ in range(4)][-1][0, 0].item()
    return float(4 * 2 * len(matrix) ** 3 / (time.perf_counter() - began))


def longest_example(context: TrainingContext) -> int:
    """Twice the longest that was seen, since most of the data wasn't; a longer one costs a retry."""
    seen = max(map(len, context.held_out("validation").all()))
    return min(2 * seen, context.choices.max_length * context.task_type.sequences)


def _free_memory(context: TrainingContext, model_bytes: int) -> int:
    """For one worker, with its model loaded. The driver's own copy makes way for the workers."""
    from tunestream.train.device import free_memory

    held = model_bytes + (context.loaded.besides(context) if context.loaded else 0)
    return (free_memory(context.base.device) + held) // _processes_per_device(context) - model_bytes


def worker_memory(context: TrainingContext) -> int:
    """Before any model is loaded."""
    from tunestream.train.device import choose_device, free_memory

    return free_memory(choose_device(context.study.device)) // _processes_per_device(context)


def spare_memory(context: TrainingContext, chosen: Plan, room: int) -> int:
    """What a worker with so much `room` has for the weights of models while it trains this one."""
    from tunestream.train.memory import Footprint

    footprint = Footprint.of(context.base, chosen.highest_rank, chosen.copies)
    return int(0.7 * room) - (footprint.peak(context.micro, longest_example(context)) - footprint.model)


def _processes_per_device(context: TrainingContext) -> int:
    from tunestream.train.device import choose_device, device_count

    devices = device_count() if choose_device(context.study.device).type == "cuda" else 1
    workers = 1 if context.study.ray else context.study.workers
    return math.ceil(workers * context.study.gpus_per_trial / devices)
