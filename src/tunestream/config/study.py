"""The typed study: every key of a study file."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from tunestream.config.hyperparameters import TUNABLES
from tunestream.config.rewards import Rewards
from tunestream.config.scoring import Guard, Metric, Sources
from tunestream.config.section import Section, Whole
from tunestream.config.training import LengthRange, Training, WrittenLength
from tunestream.config.units import Budget, parse_bytes, parse_timeout
from tunestream.errors import InputError, suggest

Text = Annotated[
    str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v), Field(min_length=1)
]
WrittenBudget = Annotated[
    Budget,
    PlainValidator(Budget.parse),
    PlainSerializer(str),
    WithJsonSchema({"type": "string", "examples": ["10x", "30m", "50M tokens"]}),
]
Size = Annotated[int, PlainValidator(parse_bytes), WithJsonSchema({"type": ["string", "integer"]})]
Seconds = Annotated[float, PlainValidator(parse_timeout), WithJsonSchema({"type": ["string", "number"]})]
ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value or [])
Trackers = Annotated[list[Literal["tensorboard", "mlflow", "wandb"]], ONE_OR_MORE]
Configurations = Annotated[list[dict[str, Any]], ONE_OR_MORE]
_NAME = {"type": "string", "minLength": 1}


class Study(Section):
    model: Annotated[
        Text, WithJsonSchema({"anyOf": [_NAME, {"type": "array", "items": _NAME, "minItems": 1}]})
    ]
    """A Hub id or a folder, of a model or an adapter. With a list, the study chooses among them."""
    other_models: SkipJsonSchema[list[Text]] = Field(default_factory=list)
    """Where `model` was given as a list, it is the first, and these are the rest."""
    revision: str | None = None
    """A branch, tag or commit of the Hub model."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    hub_kernels: bool = False
    """Let transformers download kernels from the Hub, and run them in place of the model's layers."""
    chat_template: Text | None = None
    """A Jinja template, or a file that holds one, in place of the model's."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. Default: the first of CUDA, MPS and the CPU."""
    task: str = "sft"
    """What the model is trained to do. Default: sft, or else what the model and the rows are for."""
    data: Sources = Field(min_length=1)
    """The training sources."""
    validation: Sources = Field(default_factory=list)
    """What trials are compared on. Default: held out of `data`."""
    test: Sources = Field(default_factory=list)
    """What the verdict is drawn on. Default: held out of `data`."""
    train: Training = Training()
    """A value given here is fixed, not searched."""
    search: dict[str, Any] = Field(default_factory=dict)
    """Overrides the default space, key by key."""
    reward: Rewards = Field(default_factory=list)
    """For grpo, what scores an answer: one, or a list that is summed."""
    metric: Metric | None = None
    """Default: the task's own."""
    guard: Guard | None = None
    """A set that must not get worse."""
    require: dict[str, str | list[str]] = Field(default_factory=dict)
    """Limits on the winner's latency_ms, parameters or any metric, such as {latency_ms: "<= 20"}."""
    budget: WrittenBudget = Budget(10, "runs")
    """Full runs, a time, or tokens."""
    final_length: WrittenLength | None = None
    """Train the winner and the default again at this length."""
    confirm: Whole = Field(default=0, ge=0)
    """Train the winner and the default again with this many other seeds."""
    policy: Any = "auto"
    """auto, random, grid, asha, or an Optuna sampler."""
    try_first: Configurations = Field(default_factory=list, alias="try")
    """Configurations to run first."""
    start_from: Text | None = None
    """An earlier study's folder, to learn from."""
    seed: Whole = Field(default=0, ge=0, lt=2**32)
    """Decides the order of data, the first weights and the search."""
    out: Text | None = None
    """The study's folder. Default: under runs/, named after the model and the data."""
    workers: Whole = Field(default=1, ge=1)
    """Segments that run at the same time."""
    trials_per_pass: Annotated[Whole, Field(ge=1)] | Literal["auto"] = "auto"
    """Trials that share each pass of a worker's model. auto: on a GPU, as many as fit and pay."""
    gpus_per_trial: Whole = Field(default=1, ge=1)
    """The GPUs that train each trial together. With device: cpu, that many processes."""
    shard: bool | None = None
    """Whether each of those holds only a part of the model. Default: where the whole doesn't fit."""
    timeout: Seconds | None = None
    """The longest that one segment of a trial may take, such as "30m"."""
    ray: str | None = None
    """The address of a Ray cluster, or "local"."""
    checkpoint_limit: Size | None = None
    """The disk space for checkpoints, such as "20GB"."""
    trackers: Trackers = Field(default_factory=list)
    """Where else to log the trials."""

    @classmethod
    def known_keys(cls) -> list[str]:
        return [key for key in super().known_keys() if key != "other_models"]

    @classmethod
    def advice_for(cls, unknown_key: str) -> str:
        if unknown_key in Training.model_fields:
            return f'Did you mean "train.{unknown_key}"?'
        return suggest(unknown_key, cls.known_keys(), [f"train.{key}" for key in Training.model_fields])

    @model_validator(mode="before")
    @classmethod
    def _split_a_list_of_models(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or not isinstance(given := values.get("model"), list | tuple):
            return values
        if not given or not all(isinstance(model, str | os.PathLike) and model for model in given):
            raise ValueError(f"model: got {given!r}. List one or more Hub ids or folders.")
        paths = [os.path.expanduser(model) for model in given]
        first, *others = dict.fromkeys(os.path.abspath(p) if os.path.exists(p) else p for p in paths)
        return {**values, "model": first, "other_models": others}

    @model_validator(mode="before")
    @classmethod
    def _what_a_reward_implies(cls, values: Any) -> Any:
        if not isinstance(values, Mapping) or not (values.get("reward") or values.get("task") == "grpo"):
            return values
        metric = values.get("metric") or {}
        metric = dict(metric) if isinstance(metric, Mapping | Metric) else {"name": metric}
        metric = {"name": "reward", **metric, "max_new_tokens": metric.get("max_new_tokens") or 256}
        return {"task": "grpo", **values, "metric": metric}

    @field_validator("train", "search", mode="before")
    @classmethod
    def _an_empty_section_is_no_section(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("trials_per_pass", mode="before")
    @classmethod
    def _is_a_count_or_auto(cls, trials: Any) -> Any:
        if isinstance(trials, str) and trials != "auto" and not trials.isdigit():
            raise ValueError(f'got "{trials}". Give a number, or auto.')
        return trials

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError(f'got "{device}". Choose from: auto, cpu, cuda, cuda:N, mps.')
        return device

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        for section, keys in [("search", self.search), *(("try", first) for first in self.try_first)]:
            for key in keys:
                if key == "model" and (section == "search" or not self.other_models):
                    raise ValueError(f"{section}.model: to search the model, list them: model: [A, B]")
                known = (
                    *TUNABLES,
                    "length" if section == "search" else "model",
                    *["method"] * bool(self.methods),
                )
                if key not in known:
                    raise ValueError(f'{section}: unknown key "{key}". {suggest(key, known)}')
        if self.train.drop_suspects or any(
            "drop_suspects" in keys for keys in (self.search, *self.try_first)
        ):
            raise ValueError(
                "drop_suspects: the study searches it by itself. List rows under train.leave_out."
            )
        if unknown := self.train.leave_out.keys() - (names := [source.name for source in self.data]):
            raise ValueError(
                f'train.leave_out: there is no source "{min(unknown)}". {suggest(min(unknown), names)}'
            )
        if self.methods and "method" in self.train.model_fields_set:
            raise ValueError("method is fixed under train and searched under search. Keep one of the two.")
        if any(first.get("method") not in (None, *self.methods) for first in self.try_first):
            raise ValueError(f"try.method: give one of search.method: {', '.join(self.methods)}.")
        if self.revision and self.other_models:
            raise ValueError(
                "revision: it is that of one model. Drop it, or list folders of downloaded models."
            )
        if self.length_range and self.train.length:
            raise ValueError("length is fixed under train and searched under search. Keep one of the two.")
        if ":" in self.device and (self.workers > 1 or self.gpus_per_trial > 1 or self.ray):
            raise ValueError("device: this study uses several GPUs. Give cuda, and CUDA_VISIBLE_DEVICES.")
        if self.gpus_per_trial > 1 and self.trials_per_pass not in ("auto", 1):
            raise ValueError(
                "trials_per_pass fills a GPU that one trial leaves idle, and gpus_per_trial is for a trial "
                "that one GPU can't serve. Keep one of the two, and use more GPUs with workers."
            )
        if self.shard and self.gpus_per_trial == 1:
            raise ValueError("shard: one GPU holds the whole model. Set gpus_per_trial, or drop it.")
        return self

    @property
    def methods(self) -> list[str]:
        """Those under `search`. The first is the default's."""
        given = self.search.get("method")
        given = given.get("choices", given) if isinstance(given, Mapping) else given
        methods: list[Any] = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
        if any(method not in ("lora", "qlora", "full") for method in methods) or given == []:
            raise ValueError(f"search.method: got {given!r}. List some of lora, qlora and full.")
        return list(dict.fromkeys(methods))

    @property
    def is_counted_in_epochs(self) -> bool:
        """Whether a run's length follows from the size of the data."""
        bounds = self.length_range or LengthRange()
        full = self.train.length or bounds.low or bounds.high
        return not full or any(length and length.unit == "epochs" for length in (full, self.final_length))

    @property
    def length_range(self) -> LengthRange | None:
        try:
            return None if self.search.get("length") is None else LengthRange.parse(self.search["length"])
        except InputError as error:
            raise InputError(f"search.length: {error}") from None
