"""A causal language model: the probabilities of its tokens, its greedy answers, and its files."""

import copy
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList
from transformers.utils.hub import cached_file

from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.tasks.language.lm_head import LMHead
from tunestream.tasks.language.loading import language_model_class
from tunestream.tasks.language.token_rows import TokenRows
from tunestream.text.examples import Tokens
from tunestream.train.base_model import BaseModel
from tunestream.train.device import without_cudnn
from tunestream.train.forward import EncoderDecoder, agree, plain_forward, probe_sequences
from tunestream.train.prefix_tree import Ids, Places
from tunestream.train.pretrained import without_adapter
from tunestream.train.saving import save_adapter
from tunestream.train.weights import Weights

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class LanguageModel(BaseModel):
    divisible = *BaseModel.divisible, "log_probabilities", "hits"

    def __init__(self, study: Study, dtype: str = "float32", *, text_only: bool = False) -> None:
        super().__init__(study, dtype, text_only=text_only)
        config = self.model.config.get_text_config()
        self.positions: int | None = getattr(config, "max_position_embeddings", None)
        self.token_rows: TokenRows | None = None
        with self.autocast():
            self.head = _checked_head(self.model, self.dtype)
        if self.head is None:
            self.forward, self.head_bytes_per_token = plain_forward(self.model, True), 12 * config.vocab_size

    def _load(self, config: Any) -> tuple[Any, set[str]]:
        name = language_model_class(self.is_multimodal, config.is_encoder_decoder)
        model, missing = self._from_pretrained(getattr(transformers, name), config)
        if missing:
            raise InputError(
                f'model: "{without_adapter(self.study).model}" lacks weights that a language model needs, '
                f"such as {min(missing)}.\nGive a causal language model, or use --task classify."
            )
        return model, set()

    def train_rows_of(self, tokens: Sequence[int]) -> None:
        """From now on a trial trains these tokens' embeddings too."""
        if tokens:
            self.token_rows = TokenRows(self.model, tokens)
            self.output_layer = {}  # peft can't load trained rows and an adapter for one layer.
            self._train_directly(self.token_rows.parameters)
            if self.ranks:
                self.ranks.tell("call", "train_rows_of", tokens)

    @contextmanager
    def running(self, *, dropout: bool = False, checkpointing: bool = False) -> Iterator[None]:
        if self.token_rows:
            self.token_rows.write()
        with super().running(dropout=dropout, checkpointing=checkpointing):
            yield

    def log_probabilities(self, sequences: Sequence[Tokens], temperature: float = 1) -> Tensor:
        """Of every trained token, end to end."""
        states, targets_T = self._predict(sequences)
        if head := self.head:
            head = LMHead(head.linear, head.scale / temperature, head.softcap and head.softcap / temperature)
            log_p_T = head.log_probabilities(states, targets_T)
            rows = self.token_rows
            return rows.with_gradient(log_p_T, head, states, targets_T) if rows else log_p_T
        logits_TV = states.float() if temperature == 1 else states.float() / temperature
        return -torch.nn.functional.cross_entropy(logits_TV, targets_T, reduction="none")

    def hits(self, sequences: Sequence[Tokens]) -> Tensor:
        """Whether each trained token is the likeliest one."""
        states, targets_T = self._predict(sequences)
        return (self.head.most_likely(states) if self.head else states.argmax(-1)) == targets_T

    def _predict(self, sequences: Sequence[Tokens]) -> tuple[Tensor, Tensor]:
        """Hidden states, or logits where the head is of an unknown kind, just before each trained token."""
        self._check_known([tokens.ids for tokens in sequences])
        wanted: list[Places] = [np.flatnonzero(tokens.trained[1:]) for tokens in sequences]
        targets = np.concatenate([t.ids[places + 1] for t, places in zip(sequences, wanted, strict=True)])
        # Whatever follows the last prediction changes nothing, but for the balance of experts.
        ends = [None if self.balancing else places[-1] + 1 for places in wanted]
        inputs = [tokens.ids[:end] for tokens, end in zip(sequences, ends, strict=True)]
        with self.autocast():
            states = self.forward.hidden(inputs, wanted) if self.head else self.forward.logits(inputs, wanted)
        return states.to(self.dtype), self.tensor(targets.astype(np.int64))

    def lead(self, prompt: Ids) -> Ids:
        """The tokens that the answer follows in its own sequence."""
        return (
            np.array([self.forward.start], np.int32) if isinstance(self.forward, EncoderDecoder) else prompt
        )

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Ids],
        most_tokens: int,
        stops: list[int],
        *watch: StoppingCriteria,
        choose: Callable[[Tensor, int], Tensor] | None = None,
    ) -> list[list[int]]:
        """The greedy continuation of each prompt, unless `choose` picks the tokens, given the logits and
        their place. `watch` is called after each token."""
        longest, lengths_B1 = max(prompts, key=len), np.array([[len(prompt)] for prompt in prompts])
        places_L, width = np.arange(len(longest)), len(self.lead(longest))
        # A decoder's prompts are padded on the left, and an encoder's on the right.
        real_BL = (places_L if self.model.config.is_encoder_decoder else places_L[::-1]) < lengths_B1
        ids_BL = np.zeros(real_BL.shape, np.int64)
        ids_BL[real_BL] = np.concatenate(prompts)
        settings = GenerationConfig(
            max_new_tokens=min(most_tokens, self.positions - width) if self.positions else most_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
        )

        def only_chosen(ids_BL: Tensor, logits_BV: Tensor) -> Tensor:
            assert choose
            return torch.zeros_like(logits_BV).scatter_(
                1, choose(logits_BV, ids_BL.shape[1] - width)[:, None], 1
            )

        if self.token_rows:
            self.token_rows.write()
        with without_cudnn():
            written_BL = self.model.eval().generate(
                self.tensor(ids_BL),
                attention_mask=self.tensor(real_BL.astype(np.int64)),
                generation_config=settings,
                stopping_criteria=StoppingCriteriaList(watch),
                logits_processor=[only_chosen] if choose else None,
            )
        return list(written_BL[:, width:].tolist())

    @property
    def stops(self) -> list[int]:
        """Those of its generation config."""
        own = self.model.generation_config.eos_token_id
        return [own] if isinstance(own, int) else list(own or ())

    def wider_stops(self, stops: Sequence[int]) -> list[int]:
        """`stops` and the model's own, or nothing where those suffice."""
        return [] if set(stops) <= set(self.stops) else list(dict.fromkeys([*stops, *self.stops]))

    def save(self, weights: Weights, tokenizer: Any, folder: Path, stops: Sequence[int] = ()) -> None:
        """As an adapter, where there is one."""
        if weights.adapters:
            rows = self.token_rows
            indices = dict.fromkeys(rows.layer_names, rows.tokens) if rows else None
            save_adapter(weights, folder, task_type="CAUSAL_LM", trainable_token_indices=indices)
        else:
            self.model.save_pretrained(folder)
        settings = copy.deepcopy(self.model.generation_config)
        settings.eos_token_id = self.wider_stops(stops) or settings.eos_token_id
        settings._from_model_config = False  # Or transformers would derive it from config.json again.
        settings.to_json_file(folder / "generation_config.json")
        _ending_with(tokenizer, stops).save_pretrained(folder)
        study = without_adapter(self.study)
        for name in ("tokenizer.model", *(_PROCESSOR_FILES if self.is_multimodal else ())):
            with suppress(OSError):
                shutil.copyfile(str(cached_file(study.model, name, revision=study.revision)), folder / name)


def _ending_with(tokenizer: Any, stops: Sequence[int]) -> Any:
    """A server stops at the tokenizer's EOS, and reads no generation config beside an adapter."""
    if not stops or tokenizer.eos_token_id in stops or "eos_token" in str(tokenizer.chat_template):
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stops[0])
    return tokenizer


@torch.no_grad()
def _checked_head(model: Any, dtype: torch.dtype) -> LMHead | None:
    """The head, if on this very model it gives transformers' own logits."""
    head, padded, sequences = LMHead.of(model), plain_forward(model, True), probe_sequences(model)[-1:]
    has_trunk = model.base_model is not model or model.config.is_encoder_decoder
    if type(head.linear) is not torch.nn.Linear or not has_trunk:
        return None
    wanted = [np.arange(len(sequences[0]))]
    hidden_TD = padded.hidden(sequences, wanted).to(dtype)
    if hidden_TD.shape[-1] != head.linear.in_features:
        return None
    logits_TV = torch.cat([chunk.clone() for _, chunk in head.chunks(hidden_TD)], dim=1)
    return head if agree(logits_TV, padded.logits(sequences, wanted), dtype) else None
