"""llama-server on loopback, standing in for a language model."""

import logging
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import requests
import torch

from tunestream.errors import TunestreamError
from tunestream.export.modelfile import rendered
from tunestream.tasks.language.decoding import decode
from tunestream.text.examples import Tokens
from tunestream.train.prefix_tree import Ids

logger = logging.getLogger("tunestream")


class LlamaServer:
    """It has the methods of `LanguageModel` that scoring calls. The server tokenises each prompt itself."""

    def __init__(self, url: str, key: str, tokenizer: Any) -> None:
        self.url, self.tokenizer, self.session = url, tokenizer, requests.Session()
        self.session.trust_env = False  # A proxy must not see the rows.
        self.session.headers["Authorization"] = f"Bearer {key}"

    def post(self, route: str, **body: Any) -> Any:
        if not (reply := self.session.post(f"{self.url}/{route}", json=body)).ok:
            raise TunestreamError(f"llama-server can't run the exported model: {reply.text[:300]}")
        return reply.json()

    def check_template(self) -> None:
        served = self.post("apply-template", messages=[{"role": "user", "content": "Hello"}])["prompt"]
        if (trained := rendered(self.tokenizer, "Hello")) not in (
            served,
            f"{self.tokenizer.bos_token}{served}",
        ):
            logger.warning(f"llama-server writes a chat as {served!r}, but training wrote {trained!r}.")

    def _prompt(self, ids: Ids) -> list[int]:
        return list(self.post("tokenize", content=decode(self.tokenizer, ids.tolist()))["tokens"])

    def generate(self, prompts: Sequence[Ids], most_tokens: int, *_: Any, **__: Any) -> list[list[int]]:
        greedy = {"n_predict": most_tokens, "temperature": 0, "return_tokens": True, "cache_prompt": False}
        return [self.post("completion", prompt=self._prompt(ids), **greedy)["tokens"] for ids in prompts]

    def log_probabilities(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        return torch.tensor([likeliest[token] for token, likeliest in self._trained(sequences)])

    def hits(self, sequences: Sequence[Tokens]) -> torch.Tensor:
        return torch.tensor([next(iter(likeliest)) == token for token, likeliest in self._trained(sequences)])

    def _trained(self, sequences: Sequence[Tokens]) -> Iterator[tuple[int, dict[int, float]]]:
        """Each trained token, and the likeliest in its place, down to it.

        The server scores no prompt, but it caches one, so a request costs one token. It is made to say EOS,
        since it reports nothing for half a character.
        """
        settings = {"n_predict": 1, "temperature": 0, "logit_bias": [[self.tokenizer.eos_token_id, 1e4]]}
        for tokens in sequences:
            places = np.flatnonzero(tokens.trained[1:]) + 1
            opening = self._prompt(tokens.ids[: places[0]])
            for place in places:
                *written, token = tokens.ids[places[0] : place + 1].tolist()
                for count in (32, 1024, 2**30):
                    reply = self.post("completion", prompt=opening + written, n_probs=count, **settings)
                    top = reply["completion_probabilities"][0]["top_logprobs"]
                    if token in (likeliest := {each["id"]: each["logprob"] for each in top}):
                        break
                yield token, likeliest


@contextmanager
def llama_server(file: Path, tokenizer: Any, context: int) -> Iterator[LlamaServer]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, key = free.getsockname()[1], secrets.token_hex()
    flags = f"--host 127.0.0.1 --port {port} --ctx-size {context} --threads {torch.get_num_threads()}"
    command = ["llama-server", "--model", str(file), *f"{flags} --parallel 1 --cache-ram 0 --offline".split()]
    server, environment = (
        LlamaServer(f"http://127.0.0.1:{port}", key, tokenizer),
        os.environ | {"LLAMA_API_KEY": key},
    )
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(requests.ConnectionError):
                    if server.session.get(f"{server.url}/health").ok:
                        break
                time.sleep(0.05)
            else:
                log.seek(0)
                tail = b"".join(log.readlines()[-8:]).decode(errors="replace")
                raise TunestreamError(f"llama-server can't load the exported model:\n{tail}")
            yield server
        finally:
            process.kill()
