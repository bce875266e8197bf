"""A model that gives a vector for each text. sentence-transformers has its prompts, pooling and files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tunestream.config.study import Study
from tunestream.errors import InputError
from tunestream.tasks.task import Graph
from tunestream.train.base_model import BaseModel
from tunestream.train.microbatch import MicroBatching
from tunestream.train.prefix_tree import Ids
from tunestream.train.pretrained import explained, hub_options, without_adapter
from tunestream.train.saving import merged_model
from tunestream.train.weights import Weights

Texts = tuple[Sequence[str], str | None]
"""With their role, "query" or "document", if they have one."""
_Part = tuple[list[Ids], Any, list[int]]
"""A micro-batch's sequences, the tokens of their prompt, and their places among all texts."""

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_COSINE_SCALE = 20


class Embedder(BaseModel):
    runtime: Callable[..., Tensor] | None = None
    """An export of `graph`, which then gives the vectors."""

    def __init__(self, study: Study, dtype: str, max_length: int) -> None:
        whole = without_adapter(study)
        with explained(whole.model):
            self.library = library = SentenceTransformer(whole.model, device="cpu", **hub_options(whole))
        if not hasattr(library[0], "auto_model"):
            raise InputError(f'model: "{study.model}" does not begin with a transformer. Give one that does.')
        library.max_seq_length = max_length
        library.tokenizer.pad_token = library.tokenizer.pad_token or library.tokenizer.eos_token
        library.similarity_fn_name = "dot" if library.similarity_fn_name == "dot" else "cosine"
        del library[0].model
        super().__init__(study, dtype)
        library.requires_grad_(False).eval().to(self.device, torch.float32)
        library[0].model = self.model
        self.scale = 1 if library.similarity_fn_name == "dot" else _COSINE_SCALE
        """Turns a product of two vectors into a logit."""

    def _load(self, config: Any) -> tuple[Any, set[str]]:
        """A pooler that the files lack is not used."""
        return super()._load(config)[0], set()

    def _cut(self, sides: Sequence[Texts], micro: MicroBatching) -> list[_Part]:
        library, parts, before = self.library, list[_Part](), 0
        for texts, role in sides:
            names = [name for name in _PROMPT_NAMES.get(role or "", ()) if name in library.prompts]
            prompt = library.prompts.get(names[0] if names else library.default_prompt_name or "")
            sequences, prompt_length = list[Ids](), None
            for start in range(0, len(texts), 256):  # They come padded.
                found = library.preprocess(list(texts[start : start + 256]), prompt=prompt, task=role)
                pairs = zip(found["input_ids"].numpy(), found["attention_mask"].numpy(), strict=True)
                sequences += [ids[mask > 0].astype(np.int32) for ids, mask in pairs]
                prompt_length = found.get("prompt_length")
            for part in micro.cut(sequences, packed=self.forward.is_packed):
                parts.append(([sequences[i] for i in part], prompt_length, [before + i for i in part]))
            before += len(texts)
        return parts

    def _vectors(self, part: _Part) -> Tensor:
        sequences, prompt_length, _ = part
        lengths = np.array([len(ids) for ids in sequences])
        if self.runtime:
            padded = self.library.tokenizer.pad(
                {"input_ids": [ids.tolist() for ids in sequences]}, return_tensors="pt"
            )
            vectors_BD = self.runtime(**padded, prompt_length=torch.tensor([prompt_length or 0]))
        else:
            states_BLD = pad_sequence([*self.hidden(sequences).float().split(list(lengths))], True)
            mask_BL = self.tensor((np.arange(lengths.max()) < lengths[:, None]).astype(np.int64))
            vectors_BD = self._pooled(states_BLD, mask_BL, prompt_length=prompt_length or 0)
        return vectors_BD if self.scale == 1 else torch.nn.functional.normalize(vectors_BD)

    def _pooled(self, states_BLD: Tensor, mask_BL: Tensor, **others: Any) -> Tensor:
        features: Any = {"token_embeddings": states_BLD, "attention_mask": mask_BL, **others}
        for module in list(self.library)[1:]:
            features = module(features)
        vectors_BD: Tensor = features["sentence_embedding"][:, : self.library.truncate_dim]
        return vectors_BD

    def graph(self) -> Graph:
        """With the pooling. sentence-transformers' own way to leave a prompt out of that can't be traced."""

        def compute(attention_mask: Tensor, prompt_length: Any = 0, **others: Tensor) -> Tensor:
            states_BLD = self.model(attention_mask=attention_mask, **others)[0]
            return self._pooled(states_BLD, attention_mask * (attention_mask.cumsum(1) > prompt_length))

        library, inputs, note = self.library, {}, "The pooling is part of it."
        if prompts := {role: prompt for role, prompt in library.prompts.items() if prompt}:
            note += f" Begin each text with the prompt of its role:\n\n    {prompts}"
            if not all(getattr(module, "include_prompt", True) for module in library):
                inputs["prompt_length"] = [1]
                note += "\n\nAdd `prompt_length`: an array of one number, the tokens up to the prompt's end."
        return Graph(library, library.tokenizer, compute, "sentence_embedding", note, inputs)

    def _in_order(
        self, parts: Sequence[_Part], vectors: list[Tensor], sides: Sequence[Texts]
    ) -> Sequence[Tensor]:
        order = np.argsort([place for *_, places in parts for place in places])
        return list(torch.cat(vectors)[self.tensor(order)].split([len(texts) for texts, _ in sides]))

    def embed(self, sides: Sequence[Texts], micro: MicroBatching) -> Sequence[Tensor]:
        """A matrix for each side, on the CPU."""
        with self.running():
            parts = self._cut(sides, micro)
            return [each.cpu() for each in self._in_order(parts, list(map(self._vectors, parts)), sides)]

    def backward(
        self, sides: Sequence[Texts], loss_of: Callable[..., Tensor], micro: MicroBatching
    ) -> Tensor:
        """`loss_of` takes a matrix for each side.

        Where the batch's activations don't fit, the gradient is first taken at the vectors, and then each
        micro-batch is run again to pass it on, as in GradCache (Gao et al., 2021).
        """
        parts, seed = self._cut(sides, micro), int(torch.randint(2**31, ()))
        fits = sum(len(ids) for sequences, *_ in parts for ids in sequences) <= micro.held

        def vectors(number: int) -> Tensor:
            self.seed_dropout(seed + number)  # Both passes must draw the same masks.
            return self._vectors(parts[number])

        with self.running(checkpointing=micro.checkpointing):
            # Not under no_grad, which would turn the adapters' dropout off.
            found = [vectors(n) if fits else vectors(n).detach().requires_grad_() for n in range(len(parts))]
            loss = loss_of(*self._in_order(parts, found, sides))
            loss.backward()
            for number, cached in enumerate(() if fits else found):
                vectors(number).backward(cached.grad)
        return loss.detach()

    def save(self, weights: Weights, folder: Path) -> None:
        self.library[0].model = merged_model(weights)
        try:
            self.library.save(str(folder), create_model_card=False)
        finally:
            self.library[0].model = self.model
