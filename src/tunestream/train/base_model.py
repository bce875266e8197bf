"""The base model, loaded once and shared by all trials. A task's own model may be a subclass."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.train.balancing import balancing_weight
from tunestream.train.device import choose_device, to_device
from tunestream.train.forward import Padded, choose_forward, plain_forward, probe_sequences
from tunestream.train.precision import TF32, float32_products
from tunestream.train.prefix_tree import Ids, Places
from tunestream.train.pretrained import (
    adapter_file,
    explained,
    is_decoder,
    is_multimodal,
    load_config,
    trunk_class,
    use_hub_kernels,
    weight_options,
    without_adapter,
)
from tunestream.train.quantisation import forget_packing, quantisation_options, stored_method
from tunestream.train.shards import SHARDING, Shards
from tunestream.train.targets import find_experts, find_targets, typical_weight
from tunestream.train.tokenizer import max_length_for

if TYPE_CHECKING:
    from tunestream.train.given_adapter import GivenAdapter

HEAD_FILE = "head.safetensors"


class BaseModel:
    """By itself it loads the model without a head."""

    has_sequence_head: ClassVar[bool] = False
    """Whether transformers gives it a head with one output for each sequence."""
    head_bytes_per_token = 0
    adapts_convolutions: ClassVar[bool] = False
    divisible: ClassVar[tuple[str, ...]] = ("forward.hidden",)
    """The methods that ranks divide. Each takes lists with an item a sequence, and gives rows in order."""
    probe_tokens = 64
    """A length that `probe` takes, as it takes each multiple."""

    def __init__(self, study: Study, dtype: str = "float32", *, text_only: bool = False) -> None:
        """`dtype` stands in for the study's, where that is auto. With `text_only`, a vision or audio tower
        is not told apart from the text decoder."""
        self.study, self.method = study, study.train.method
        self.device = choose_device(study.device)
        dtype = dtype if study.train.dtype == "auto" else study.train.dtype
        self.tf32 = dtype == TF32
        self.dtype: torch.dtype = torch.float32 if self.tf32 else getattr(torch, dtype)
        self.is_multimodal = is_multimodal(load_config(study)) and not text_only
        self.new_head: Any = None
        """The last layer, if the model's files did not hold it."""
        self.added_head: Any = None
        self.ranks: Any = None
        """The `Ranks` that it leads, with `gpus_per_trial`."""
        self.model, trained = self._load(copy.deepcopy(load_config(study)))
        trunk = self.model.base_model
        adapted = getattr(trunk, "language_model", trunk) if self.is_multimodal else trunk
        names, convolutions = study.train.lora_targets, self.adapts_convolutions
        self.targets = {} if self.method == "full" else find_targets(self.model, names, adapted, convolutions)
        self.experts = {} if self.method == "full" else find_experts(self.model, names)
        self.balancing = balancing_weight(self.model)
        self.output_layer = self._output_layer()
        """By its name, where it can take an adapter."""
        self.given: GivenAdapter | None = None
        """The adapter that trials train further. It is attached whenever no trial's is."""
        if adapter_file(study):
            self._attach_given()
        self.attached: Any = None
        """The `Weights` that are on the model just now."""
        self.direct: dict[str, nn.Parameter] = {}
        """The weights that a trial trains besides its adapters."""
        self.pristine: dict[str, Tensor] = {}
        if self.method == "full":
            self.output_layer = {}
        self._train_directly(
            {n: w for n, w in self.model.named_parameters() if self.method == "full" or n in trained}
        )
        weights = [*self.model.parameters(), *(self.given.weights if self.given else ())]
        self.fingerprint = _fingerprint(weights, f"{self.dtype} {self.method} {self.device.type}")
        self.shards: Shards | None = None
        if SHARDING.get():
            _ = self.weight_rms  # While the layers are whole.
            self.shards = Shards(self.model, self.device)
        if study.hub_kernels:
            use_hub_kernels(self.model)
        self._autocast = bool(self.direct) and self.dtype != torch.float32
        with self.autocast():
            self.forward = self._choose_forward()

    def _output_layer(self) -> dict[str, Any]:
        layer = self.model.get_output_embeddings() if self.model.can_generate() else None
        return {name: layer for name, m in self.model.named_modules() if m is layer and type(m) is nn.Linear}

    def _choose_forward(self) -> Padded:
        causal, max_length = is_decoder(self.study), max_length_for(self.study)
        if self.dtype == torch.float16:
            _refuse_overflow(self.model, causal)
        return choose_forward(self.model, causal, max_length, self.dtype, self.has_sequence_head)

    def _load(self, config: Any) -> tuple[Any, set[str]]:
        """The frozen model, and the names of its weights that are trained under every method."""
        return self._from_pretrained(trunk_class(self.study), config)

    def _from_pretrained(
        self, kind: Any, config: Any, unquantised: list[str] | None = None, **options: Any
    ) -> tuple[Any, set[str]]:
        """The frozen model, and the names of the weights that its files did not hold."""
        study = without_adapter(self.study)
        options |= weight_options(study)
        options |= quantisation_options(config, self.method, self.dtype, self.device, unquantised)
        stored = torch.float32 if self.method == "full" else self.dtype
        with explained(study.model), self._seeded():
            model, found = kind.from_pretrained(
                study.model, config=config, dtype=stored, output_loading_info=True, **options
            )
        if "device_map" not in options and not SHARDING.get():
            model.to(self.device)
        if stored_method(load_config(study)):
            forget_packing(model)
        for layer in model.modules():
            # On such CPUs bitsandbytes repacks a layer at its first evaluation, into a form that can't train.
            if getattr(layer, "support_avx512bf16_for_cpu", False):
                layer.support_avx512bf16_for_cpu = False
        missing = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
        return model.requires_grad_(False).eval(), missing

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """New weights are the same in every process."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.study.seed)
            yield

    def _attach_given(self) -> None:
        from tunestream.train.given_adapter import GivenAdapter

        self.given = GivenAdapter(
            self.study,
            self.model,
            self.output_layer,
            ignores_head=self.has_sequence_head,
            multimodal=self.is_multimodal,
        )
        if self.method == "full":
            self.merge_given()
        else:
            self.targets, self.experts = self.given.layers, self.given.experts

    def as_in(self, facts: Mapping[str, Any]) -> Self:
        """A study that began without adapters on experts, and without their balancing loss, goes on so."""
        if not facts.get("trains_experts"):
            self.experts, self.balancing = {}, 0.0
        return self

    def merge_given(self) -> None:
        if self.given:
            self.given.merge()
        self.given = None

    def add_head(self, build: Callable[[], nn.Module]) -> None:
        """A head that transformers doesn't have. It is saved beside the model, and loaded from there."""
        with self._seeded():
            self.added_head = head = build().requires_grad_(False).to(self.device)
        if os.path.isfile(file := os.path.join(self.study.model, HEAD_FILE)):
            head.load_state_dict(load_file(file))
        else:
            self.new_head = head
        self._train_directly(dict(head.named_parameters(prefix="added_head")))

    def _train_directly(self, weights: dict[str, nn.Parameter]) -> None:
        """Trained weights stay in float32, since small updates would vanish in bfloat16."""
        for name, weight in weights.items():
            weight.data = weight.data.float()
            self.direct[name], self.pristine[name] = weight, weight.detach().cpu()

    def rewrite(self, values: dict[Any, Tensor]) -> None:
        """Give some of the `direct` weights other values, which every trial then starts from."""
        for weight, new in values.items():
            weight.data = new
        self._train_directly(dict(self.direct))

    def keep_pristine_on_device(self) -> None:
        """For a task that goes back to the base model at every step."""
        self.pristine = {name: values.to(self.device) for name, values in self.pristine.items()}

    def seed_dropout(self, seed: int) -> None:
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self._autocast)

    @contextmanager
    def running(self, *, dropout: bool = False, checkpointing: bool = False) -> Iterator[None]:
        """Every forward pass happens inside this, with its backward pass."""
        if self.model.training != dropout:
            self.model.train(dropout)
        ranks = self.ranks.running(checkpointing) if self.ranks else nullcontext()
        with ranks, self.forward.running(checkpointing), float32_products(TF32 if self.tf32 else None):
            yield

    def undivided(self) -> AbstractContextManager[None]:
        """For passes that a hook of this process must see whole."""
        return self.ranks.undivided() if self.ranks else nullcontext()

    def hidden(self, sequences: Sequence[Ids], wanted: Sequence[Places] | None = None) -> Tensor:
        """The last hidden states at the wanted positions of each sequence, or at all, end to end."""
        self._check_known(sequences)
        with self.autocast():
            return self.forward.hidden(sequences, wanted or [np.arange(len(ids)) for ids in sequences])

    def probe(self, tokens: int) -> None:
        """A forward pass over random input, for measuring memory."""
        known = min(1000, self.model.config.get_text_config().vocab_size)
        self.hidden([np.random.default_rng(0).integers(5, known, tokens).astype(np.int32)])

    def _check_known(self, sequences: Sequence[Ids]) -> None:
        """On a GPU an unknown token would end the process."""
        known = self.model.config.get_text_config().vocab_size
        if (highest := max(ids.max() for ids in sequences)) >= known:
            raise InputError(
                f"model: its tokenizer gives the token {highest}, but it has only {known} embeddings.\n"
                "Call resize_token_embeddings(len(tokenizer)) and save it again."
            )

    @property
    def width(self) -> int:
        return int(self.model.config.get_text_config().hidden_size)

    @cached_property
    def weight_rms(self) -> float:
        return typical_weight(self.targets) if self.targets else 0.0

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        """On the model's device."""
        return to_device(array, self.device)


def _fingerprint(weights: Sequence[Tensor], rounding: str) -> str:
    """From a sample of each weight."""
    samples = [weight.data.flatten()[:: weight.numel() // 16 + 1].float() for weight in weights]
    return xxhash.xxh3_128_hexdigest(rounding.encode() + torch.cat(samples).cpu().numpy().tobytes())


@torch.no_grad()
def _refuse_overflow(model: Any, causal: bool) -> None:
    """Every trial would diverge, whatever its learning rate."""
    sequences = probe_sequences(model)[:1]
    if not plain_forward(model, causal).hidden(sequences, [np.arange(len(sequences[0]))]).isfinite().all():
        raise InputError(
            "train.dtype: this model's activations overflow in float16.\n"
            "Use train.dtype=bfloat16, which is slower on a GPU that emulates it, or float32."
        )
