"""The base model, loaded once, and what tasks ask of it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.text.examples import Tokens
from tunestream.train.device import choose_device, to_device
from tunestream.train.forward import Padded, agree, choose_forward, probe_sequences
from tunestream.train.head_classes import head_classes
from tunestream.train.lm_head import LMHead
from tunestream.train.prefix_tree import Ids, Places
from tunestream.train.pretrained import (
    adapter_file,
    explained,
    is_decoder,
    is_multimodal,
    language_model_class,
    load_config,
    weight_options,
    without_adapter,
)
from tunestream.train.quantisation import quantisation_options, stored_method, warn_of_whole_experts
from tunestream.train.targets import find_targets, typical_weight
from tunestream.train.token_rows import TokenRows
from tunestream.train.tokenizer import max_length_for

if TYPE_CHECKING:
    from tunestream.train.given_adapter import GivenAdapter


class BaseModel:
    def __init__(
        self,
        study: Study,
        labels: Sequence[str] = (),
        *,
        keeps_head: bool = False,
        as_released: bool = False,
        dtype: str = "float32",
    ) -> None:
        """With `keeps_head`, `labels` are the classes of the model's own head, in its order. `dtype`
        stands in for the study's, where that is auto.

        Release 0.1.0 kept any head of the right size, and put adapters on vision and audio towers too.
        """
        self.method, self.labels = study.train.method, list(labels)
        self.device = choose_device(study.device)
        self.dtype: torch.dtype = getattr(torch, dtype if study.train.dtype == "auto" else study.train.dtype)
        self.is_multimodal = is_multimodal(load_config(study)) and not as_released
        self.model, missing = _load(
            without_adapter(study), self.labels, self.device, self.dtype, keeps_head, self.is_multimodal
        )
        if self.labels and head_classes(load_config(study)) and not keeps_head and not as_released:
            missing |= _renew_head(self.model, missing, len(self.labels), study.seed)
        trunk = self.model.base_model
        adapted = getattr(trunk, "language_model", trunk) if self.is_multimodal else trunk
        self.targets = (
            {} if self.method == "full" else find_targets(self.model, study.train.lora_targets, adapted)
        )
        self.given = self._given_adapter(study) if adapter_file(study) else None
        """The adapter that trials train further. It is attached whenever no trial's is."""
        if self.given:
            self.targets = self.given.layers
        self.token_rows: TokenRows | None = None
        inside = set(self.model.base_model.parameters())
        self.direct = {
            name: weight
            for name, weight in self.model.named_parameters()
            if self.method == "full" or (self.labels and (name in missing or weight not in inside))
        }
        """The model's own weights that a trial trains."""
        self.new_head = _new_head(self.model, missing, len(self.labels)) if self.labels else None
        """A classifier's last layer, if the model's files did not hold it."""
        self.label_log_shares: Tensor | None = None
        """While it is set, `class_logits` gives it for every text: the majority class, as a baseline."""
        for weight in self.direct.values():
            weight.data = weight.data.float()
        self.pristine = {name: weight.detach().cpu() for name, weight in self.direct.items()}
        weights = [*self.model.parameters(), *(self.given.weights if self.given else ())]
        self.fingerprint = _fingerprint(weights, f"{self.dtype} {self.method} {self.device.type}")
        # Trained weights stay in float32: small updates would vanish in bfloat16.
        self._autocast = bool(self.direct) and self.dtype != torch.float32
        causal = is_decoder(study)
        with self.autocast():
            if self.dtype == torch.float16:
                _refuse_overflow(self.model, causal)
            self.forward = choose_forward(self.model, causal, max_length_for(study), self.dtype)
            self.head = None if self.labels else _checked_head(self.model, self.dtype)
        if self.head is None and not self.labels:
            self.forward = Padded(self.model, causal)

    def _given_adapter(self, study: Study) -> "GivenAdapter | None":
        from tunestream.train.given_adapter import GivenAdapter

        given = GivenAdapter(study, self.model, classifies=bool(self.labels), multimodal=self.is_multimodal)
        if self.method != "full":
            return given
        given.merge()
        return None

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self._autocast)

    def keep_pristine_on_device(self) -> None:
        """For a task that goes back to the base model at every step."""
        self.pristine = {name: values.to(self.device) for name, values in self.pristine.items()}

    def train_rows_of(self, tokens: Sequence[int]) -> None:
        """From now on a trial trains these tokens' embeddings too."""
        if tokens:
            self.token_rows = TokenRows(self.model, tokens)
            self.direct |= self.token_rows.parameters
            self.pristine |= {name: rows.detach().cpu() for name, rows in self.token_rows.parameters.items()}

    @contextmanager
    def running(self, *, dropout: bool = False, checkpointing: bool = False) -> Iterator[None]:
        """Every forward pass happens inside this, with its backward pass."""
        if self.model.training != dropout:
            self.model.train(dropout)
        if self.token_rows:
            self.token_rows.write()
        with self.forward.running(checkpointing):
            yield

    @property
    def width(self) -> int:
        return int(self.model.config.get_text_config().hidden_size)

    @cached_property
    def weight_rms(self) -> float:
        return typical_weight(self.targets) if self.targets else 0.0

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        """On the model's device."""
        return to_device(array, self.device)

    def _check_known(self, sequences: Sequence[Ids]) -> None:
        """On a GPU an unknown token would end the process."""
        known = self.model.config.get_text_config().vocab_size
        if (highest := max(ids.max() for ids in sequences)) >= known:
            raise InputError(
                f"model: its tokenizer gives the token {highest}, but it has only {known} embeddings.\n"
                "Call resize_token_embeddings(len(tokenizer)) and save it again."
            )

    def class_logits(self, sequences: Sequence[Ids]) -> Tensor:
        if self.label_log_shares is not None:
            return self.label_log_shares.expand(len(sequences), -1)
        self._check_known(sequences)
        with self.autocast():
            return self.forward.class_logits(sequences).float()

    def log_probabilities(self, sequences: Sequence[Tokens]) -> Tensor:
        """Of every trained token, end to end."""
        states, targets_T = self._predict(sequences)
        if self.head:
            log_p_T = self.head.log_probabilities(states, targets_T)
            rows = self.token_rows
            return rows.with_gradient(log_p_T, self.head, states, targets_T) if rows else log_p_T
        return -torch.nn.functional.cross_entropy(states.float(), targets_T, reduction="none")

    def hits(self, sequences: Sequence[Tokens]) -> Tensor:
        """Whether each trained token is the likeliest one."""
        states, targets_T = self._predict(sequences)
        return (self.head.most_likely(states) if self.head else states.argmax(-1)) == targets_T

    def _predict(self, sequences: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        """Hidden states, or logits where the head is of an unknown kind, just before each trained token."""
        self._check_known([tokens.ids for tokens in sequences])
        wanted: list[Places] = [np.flatnonzero(tokens.trained[1:]) for tokens in sequences]
        targets = np.concatenate([t.ids[places + 1] for t, places in zip(sequences, wanted, strict=True)])
        # Whatever follows the last prediction changes nothing.
        inputs = [t.ids[: places[-1] + 1] for t, places in zip(sequences, wanted, strict=True)]
        with self.autocast():
            states = self.forward.hidden(inputs, wanted) if self.head else self.forward.logits(inputs, wanted)
        return states.to(self.dtype), self.tensor(targets.astype(np.int64))


def _load(
    study: Study,
    labels: list[str],
    device: torch.device,
    dtype: torch.dtype,
    keeps_head: bool,
    multimodal: bool,
) -> tuple[Any, set[str]]:
    """The frozen model, and the names of the weights that its files did not hold."""
    config, options = copy.deepcopy(load_config(study)), weight_options(study)
    if labels:
        if not keeps_head:
            config.id2label = dict(enumerate(labels))
            config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = "single_label_classification"
        options["ignore_mismatched_sizes"] = True
    is_quantised = study.train.method == "qlora" or stored_method(config)
    spared = _classifier_parts(config, study.trust_remote_code) if labels and is_quantised else None
    options |= quantisation_options(config, study.train.method, dtype, device, spared)
    kind: Any = AutoModelForSequenceClassification if labels else language_model_class(multimodal)
    stored = torch.float32 if study.train.method == "full" else dtype
    with explained(study.model), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(study.seed)  # A new classifier is the same in every process.
        model, found = kind.from_pretrained(
            study.model, config=config, dtype=stored, output_loading_info=True, **options
        )
    missing = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    if missing and not labels:
        raise InputError(
            f'model: "{study.model}" lacks weights that a language model needs, such as {min(missing)}.\n'
            "Give a causal language model, or use --task classify."
        )
    if "device_map" in options:
        warn_of_whole_experts(model)
    else:
        model.to(device)
    for layer in model.modules():
        # On such CPUs bitsandbytes repacks a layer at its first evaluation, into a form that can't train.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
    return model.requires_grad_(False).eval(), missing


def _fingerprint(weights: Sequence[Tensor], rounding: str) -> str:
    """From a sample of each weight."""
    samples = [weight.data.flatten()[:: weight.numel() // 16 + 1].float() for weight in weights]
    return xxhash.xxh3_128_hexdigest(rounding.encode() + torch.cat(samples).cpu().numpy().tobytes())


def _new_head(model: Any, missing: set[str], classes: int) -> torch.nn.Linear | None:
    layers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear)
        and layer.out_features == classes
        and f"{name}.weight" in missing
    ]
    return layers[-1] if layers else None


def _renew_head(model: Any, missing: set[str], classes: int, seed: int) -> set[str]:
    """A head for as many other classes was loaded, and starts afresh. The names of its weights."""
    inside = set(model.base_model.modules())
    name, layer = [
        (name, layer)
        for name, layer in model.named_modules()
        if getattr(layer, "out_features", None) == classes and layer not in inside
    ][-1]
    if f"{name}.weight" not in missing:
        fresh = torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(seed))
        layer.weight.data = (0.02 * fresh).to(layer.weight)
        if layer.bias is not None:
            layer.bias.data = torch.zeros_like(layer.bias)
    return {f"{name}.{part}" for part, _ in layer.named_parameters()}


def _classifier_parts(config: Any, trust_remote_code: bool) -> list[str]:
    """They are trained, so they can't be quantised."""
    with torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(config, trust_remote_code=trust_remote_code)
    return [name for name, part in model.named_children() if part is not model.base_model] + ["pooler"]


@torch.no_grad()
def _refuse_overflow(model: Any, causal: bool) -> None:
    """Every trial would diverge, whatever its learning rate."""
    sequences = probe_sequences(model)[:1]
    if not Padded(model, causal).hidden(sequences, [np.arange(len(sequences[0]))]).isfinite().all():
        raise InputError(
            "train.dtype: this model's activations overflow in float16.\n"
            "Use train.dtype=bfloat16, which is slower on a GPU that emulates it, or float32."
        )


@torch.no_grad()
def _checked_head(model: Any, dtype: torch.dtype) -> LMHead | None:
    """The head, if on this very model it gives transformers' own logits."""
    head, padded, sequences = LMHead.of(model), Padded(model, causal=True), probe_sequences(model)[-1:]
    if type(head.linear) is not torch.nn.Linear or model.base_model is model:
        return None
    wanted = [np.arange(len(sequences[0]))]
    hidden_TD = padded.hidden(sequences, wanted).to(dtype)
    if hidden_TD.shape[-1] != head.linear.in_features:
        return None
    logits_TV = torch.cat([chunk.clone() for _, chunk in head.chunks(hidden_TD)], dim=1)
    return head if agree(logits_TV, padded.logits(sequences, wanted), dtype) else None
