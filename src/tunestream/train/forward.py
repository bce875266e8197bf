"""Run a model over sequences of unlike lengths: packed where it allows that, otherwise padded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tunestream.train import attention
from tunestream.train.balancing import balancing_weight
from tunestream.train.device import is_out_of_memory, same_draws_on_mps, to_device, without_cudnn
from tunestream.train.fused import find_fused
from tunestream.train.prefix_tree import Ids, Places, PrefixTree

# What follows attention in a layer, and treats each position alone.
_FEED_FORWARD = ("mlp", "ffn", "feed_forward")
_MOST_ROUNDING = 0.2
"""Through 32 layers with random weights, two bfloat16 attention kernels differ by 0.05 to 0.08."""


class Padded:
    """transformers' own forward pass, which every model has."""

    is_packed = False

    def __init__(self, model: Any, causal: bool) -> None:
        self.model, self.causal = model, causal
        self.separator: int | None = None
        """For pairs of texts, the token after which the token type is 1."""

    def hidden(self, sequences: Sequence[Ids], wanted: Sequence[Places]) -> Tensor:
        """The last hidden states at the wanted positions of each sequence, end to end."""
        return self._pick(self.model.base_model(**self._inputs(sequences))[0], wanted)

    def logits(self, sequences: Sequence[Ids], wanted: Sequence[Places]) -> Tensor:
        return self._pick(self.model(**self._inputs(sequences)).logits, wanted)

    def sequence_logits(self, sequences: Sequence[Ids]) -> Tensor:
        """Of a head that gives one row for each sequence."""
        if not self.causal:
            return self._encoder_logits(sequences)
        last = [np.array([len(ids) - 1]) for ids in sequences]
        return cast(Tensor, self.model.score(self.hidden(sequences, last)))

    def _encoder_logits(self, sequences: Sequence[Ids]) -> Tensor:
        return cast(Tensor, self.model(**self._inputs(sequences)).logits)

    def _inputs(self, sequences: Sequence[Ids], spare: int = 0) -> dict[str, Any]:
        lengths = np.array([len(ids) for ids in sequences])
        real_BL = np.arange(lengths.max() + spare) < lengths[:, None]
        ids_BL = np.full(real_BL.shape, 0 if self.causal else self.model.config.pad_token_id or 0, np.int64)
        ids_BL[real_BL] = np.concatenate(sequences)
        types = self._token_types(ids_BL, np.arange(lengths.max()))
        return self._on_device(input_ids=ids_BL, attention_mask=real_BL.astype(np.int64), **types)

    def _token_types(self, ids_BL: Places, positions_L: Places) -> dict[str, Places]:
        if self.separator is None:
            return {}
        before_BL = (ids_BL == self.separator).cumsum(1) - (ids_BL == self.separator)
        starts_L = np.arange(len(positions_L)) - positions_L
        return {"token_type_ids": (before_BL > before_BL[:, starts_L]).astype(np.int64)}

    def _on_device(self, **arrays: Places) -> dict[str, Any]:
        tensors = {name: to_device(array, self.model.device) for name, array in arrays.items()}
        return tensors | ({"use_cache": False} if self.causal else {})

    def _pick(self, states_BLD: Tensor, wanted: Sequence[Places]) -> Tensor:
        places = np.concatenate([row * states_BLD.shape[1] + chosen for row, chosen in enumerate(wanted)])
        return states_BLD.flatten(0, 1).index_select(0, to_device(places, states_BLD.device))

    @contextmanager
    def running(self, checkpointing: bool = False) -> Iterator[None]:
        """Hold this from a forward pass to the end of its backward pass, which may repeat layers."""
        # transformers' own switch works in training mode only, and dpo trains with dropout off.
        layers = list(layers_of(self.model)) if checkpointing else []
        repeated = partial(checkpoint, use_reentrant=False)
        if self.model.device.type == "mps":
            repeated = partial(repeated, context_fn=same_draws_on_mps)
        with without_cudnn(), wrapped(dict.fromkeys(layers, repeated)):
            yield


class Packed(Padded):
    """No padding, shared openings computed once, and the last feed-forward block only where it is read."""

    is_packed = True

    def __init__(self, model: Any, causal: bool) -> None:
        super().__init__(model, causal)
        AttentionInterface.register(attention.NAME, attention.packed_attention)
        self.windows: set[int | None] = set()
        self.group_ends: dict[int, Places] = {}
        """Where each trial's rows end in a layer's input, by its rows: all tokens, or those that are read."""
        self._last_layer = layers_of(model)[-1]
        self._read: Tensor | None = None
        self._fused = find_fused(model)
        self._narrowed = () if balancing_weight(model) else _FEED_FORWARD  # That loss reads every position.
        # RoBERTa and its kin number positions from just past the padding token.
        padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
        self._first_position = 0 if padding is None or causal else padding + 1
        # Short sequences share an attention call: on a GPU a call costs more than many masked scores.
        self._span_tokens = 96 if model.device.type == "cpu" else 256

    @contextmanager
    def running(self, checkpointing: bool = False) -> Iterator[None]:
        config = self.model.config.get_text_config()
        blocks = [block for name, block in self._last_layer.named_children() if name in self._narrowed]
        native, config._attn_implementation = config._attn_implementation, attention.NAME
        try:
            narrowed = dict.fromkeys(blocks, self._where_read)
            with super().running(checkpointing), wrapped(self._fused), wrapped(narrowed):
                yield
        finally:
            config._attn_implementation = native

    def _where_read(self, forward: Callable[..., Any], states_BTD: Tensor, *others: Any, **named: Any) -> Any:
        if others or named or self._read is None or states_BTD.dim() != 3:
            return forward(states_BTD, *others, **named)
        output_BRD = forward(states_BTD.index_select(1, self._read))
        return output_BRD.new_zeros(states_BTD.shape).index_copy(1, self._read, output_BRD)

    def hidden(
        self,
        sequences: Sequence[Ids],
        wanted: Sequence[Places],
        groups: Sequence[int] = (),
        **to_attention: Any,
    ) -> Tensor:
        """Where trials share the pass, `groups` counts the sequences of each."""
        inputs, places = self._lay_out(sequences, wanted, groups)
        states_TD: Tensor = self.model.base_model(**inputs, **to_attention)[0].squeeze(0)
        return states_TD.index_select(0, places)

    def step(self, ids_B: Tensor, positions_B: Tensor, kv: Any) -> Tensor:
        """The hidden state of one more token for each sequence of a `KVCache`."""
        self._read, inputs = None, {"input_ids": ids_B[None], "position_ids": positions_B[None]}
        return cast(Tensor, self.model.base_model(**inputs, use_cache=False, packing=None, kv=kv)[0][0])

    def _encoder_logits(self, sequences: Sequence[Ids]) -> Tensor:
        """Each head reads the first token of each row, so it gets one row of one token a sequence."""
        first_B1D = self.hidden(sequences, [np.array([0])] * len(sequences))[:, None]
        pooler = getattr(self.model.base_model, "pooler", None)
        pooled_BD = pooler(first_B1D) if pooler else None
        if isinstance(pooler, nn.Linear):  # ALBERT's trunk picks the token and applies the activation.
            pooled_BD = self.model.base_model.pooler_activation(pooler(first_B1D[:, 0]))
        states = BaseModelOutputWithPooling(last_hidden_state=first_B1D, pooler_output=pooled_BD)
        with wrapped({self.model.base_model: lambda *_, **__: states}):
            return cast(Tensor, self.model(first_B1D.new_zeros(len(sequences), 1, dtype=torch.long)).logits)

    def _lay_out(
        self, sequences: Sequence[Ids], wanted: Sequence[Places], groups: Sequence[int]
    ) -> tuple[dict[str, Any], Tensor]:
        layout = PrefixTree(sequences, causal=self.causal, span_tokens=self._span_tokens, groups=groups)
        places, packing = layout.places(wanted), attention.Packing(layout, self.model.device)
        self.windows = packing.windows
        read = np.unique(places)
        self._read = to_device(read, self.model.device) if len(read) < 0.9 * len(layout.ids) else None
        self.group_ends = {
            len(read): read.searchsorted(layout.group_ends),
            len(layout.ids): layout.group_ends,
        }
        types = self._token_types(layout.ids[None], layout.positions)
        positions = layout.positions + self._first_position
        inputs = self._on_device(input_ids=layout.ids[None], position_ids=positions[None], **types)
        return inputs | {"packing": packing}, to_device(places, self.model.device)


class EncoderDecoder(Padded):
    """The encoder reads a sequence up to its first wanted position, and the decoder the rest.

    Attention sees padded rows, but the linear layers, which do most of the work, get the real tokens alone.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model, causal=True)
        start = getattr(model.config, "decoder_start_token_id", None)
        self.start: int = model.config.get_text_config().bos_token_id if start is None else start
        self._real: dict[tuple[int, ...], Tensor] = {}
        """The places of each stack's real tokens, by the shape of its batch."""

    def hidden(self, sequences: Sequence[Ids], wanted: Sequence[Places]) -> Tensor:
        """As the output layer gets them. T5 has no trunk without that layer, and scales them for it."""
        with wrapped(dict.fromkeys(filter(None, [self.model.get_output_embeddings()]), lambda _, x: x)):
            return self._run(self.model.base_model, sequences, wanted)

    def logits(self, sequences: Sequence[Ids], wanted: Sequence[Places]) -> Tensor:
        return self._run(self.model, sequences, wanted)

    def _run(self, model: Any, sequences: Sequence[Ids], wanted: Sequence[Places]) -> Tensor:
        sides = [np.split(ids, places[:1] + 1) for ids, places in zip(sequences, wanted, strict=True)]
        read = self._inputs([prompt for prompt, _ in sides])
        width, answers = read["input_ids"].shape[1], [np.r_[self.start, answer] for _, answer in sides]
        written = self._inputs(answers, spare=max(map(len, answers)) == width)  # The two shapes must differ.
        masks = (read["attention_mask"], written["attention_mask"])
        self._real = {mask.shape: mask.flatten().nonzero()[:, 0] for mask in masks if not mask.all()}
        states_BLD = model(**read, decoder_input_ids=written["input_ids"])[0]
        return self._pick(states_BLD, [places - places[0] for places in wanted])

    def _unpadded(self, forward: Callable[[Tensor], Tensor], states_BLD: Tensor) -> Tensor:
        if (real_T := self._real.get(shape := states_BLD.shape[:-1])) is None:
            return forward(states_BLD)
        output_TD = forward(states_BLD.flatten(0, 1).index_select(0, real_T))
        padded_ND = output_TD.new_zeros(shape.numel(), output_TD.shape[1])
        return padded_ND.index_put_((real_T,), output_TD).view(*shape, -1)

    @contextmanager
    def running(self, checkpointing: bool = False) -> Iterator[None]:
        modules = layers_of(self.model).named_modules()
        by_token = [m for name, m in modules if isinstance(m, nn.Linear) or name.endswith("DenseReluDense")]
        with super().running(checkpointing), wrapped(dict.fromkeys(by_token, self._unpadded)):
            yield


def plain_forward(model: Any, causal: bool) -> Padded:
    return EncoderDecoder(model) if model.config.is_encoder_decoder else Padded(model, causal)


@contextmanager
def wrapped(wrappers: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Have each module call wrapper(its forward, *arguments) for a while."""
    before = {module: vars(module).get("forward") for module in wrappers}
    for module, wrapper in wrappers.items():
        vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        for module, forward in before.items():
            del vars(module)["forward"]
            if forward:
                vars(module)["forward"] = forward


def layers_of(model: Any) -> nn.ModuleList:
    if model.config.is_encoder_decoder:
        return _layers_in(model.get_encoder()) + _layers_in(model.get_decoder())
    return _layers_in(model.base_model)


def _layers_in(stack: nn.Module) -> nn.ModuleList:
    lists = (module for module in stack.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()))


def probe_sequences(model: Any) -> list[Ids]:
    """Short ones, where a leak weighs most. Two of them open alike."""
    ids = np.random.default_rng(0).integers(5, min(1000, model.config.get_text_config().vocab_size), 24)
    return [part.astype(np.int32) for part in (ids[:12], np.r_[ids[:9], ids[12:15]], ids[15:19], ids[19:])]


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether each row differs by no more than rounding in `dtype` explains."""
    return _largest_error(ours, theirs) < (2e-3 if dtype == torch.float32 else 5e-2)


def _largest_error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return torch.inf
    return float(((ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)).max())


@torch.no_grad()
def choose_forward(
    model: Any, causal: bool, max_length: int, dtype: torch.dtype, has_sequence_head: bool
) -> Padded:
    """Packed, if on this very model it gives what transformers' own forward pass gives."""
    padded, sequences = plain_forward(model, causal), probe_sequences(model)
    pools = has_sequence_head and not causal
    if model.config.is_encoder_decoder or not model.is_backend_compatible():
        return padded

    # Leaving some positions out tries `_where_read`.
    wanted = [np.r_[:2, len(ids) // 2 : len(ids)] for ids in sequences]

    def outputs(forward: Padded) -> Tensor:
        with forward.running():
            return forward.sequence_logits(sequences) if pools else forward.hidden(sequences, wanted)

    def is_rounding(ours: Tensor, theirs: Tensor) -> bool:
        """A deep model magnifies rounding. See how far, by moving its embeddings in their last bit."""
        nudge = 1 + torch.finfo(dtype).eps
        with model.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded * nudge):
            noise = _largest_error(outputs(padded), theirs)
        return _largest_error(ours, theirs) < min(2 * noise, _MOST_ROUNDING)

    try:
        packed = Packed(model, causal)
        ours, theirs = outputs(packed), outputs(padded)
        is_close = agree(ours, theirs, dtype) or is_rounding(ours, theirs)
        same = is_close and not _leaks(packed, sequences[-2:], pools)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return padded
    return packed if same and not hides_a_window(model, packed, max_length) else padded


@torch.enable_grad()
def _leaks(packed: Packed, sequences: Sequence[Ids], pools: bool) -> bool:
    """Whether a sequence depends on more tokens than its own. Rounding can hide that in the outputs, but
    without a leak the gradient at all other tokens is exactly zero."""
    zeros: list[Tensor] = []
    own = len(sequences[-1])

    def watched(_: nn.Module, __: Any, embedded_BTD: Tensor) -> Tensor:
        zeros.append(torch.zeros_like(embedded_BTD, requires_grad=True))
        return embedded_BTD + zeros[-1]

    with packed.running(), packed.model.get_input_embeddings().register_forward_hook(watched):
        if pools:
            outputs = packed.sequence_logits(sequences)[-1:]
        else:
            outputs = packed.hidden(sequences, [np.arange(len(ids)) for ids in sequences])[-own:]
        [gradient_BTD] = torch.autograd.grad(outputs[:, 0].sum(), zeros[:1])
    return int((gradient_BTD.abs() > 0).any(-1).sum()) > own


def hides_a_window(model: Any, packed: Packed, max_length: int) -> bool:
    """Some models narrow attention through their mask alone, which short probes can't show."""
    config = model.config.get_text_config()
    if (getattr(config, "attention_chunk_size", None) or max_length) < max_length:
        return True
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    window = getattr(config, "sliding_window", None) or max_length
    return slides and window < max_length and not any(packed.windows)
