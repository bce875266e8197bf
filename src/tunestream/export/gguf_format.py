"""GGUF, by llama.cpp's own converter and quantiser, with a Modelfile for Ollama."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from tunestream import wording
from tunestream.errors import InputError, import_extra, suggest
from tunestream.export.card import public_name
from tunestream.export.llama_server import llama_server
from tunestream.export.modelfile import modelfile, rendered
from tunestream.store.records import Description
from tunestream.tasks.task import Task
from tunestream.train.pretrained import explained

_CONVERTER, _PROGRAMS = "convert_hf_to_gguf.py", ("llama-quantize", "llama-server", "llama-tokenize")
_INSTALL = """--format gguf needs llama.cpp, but PATH has no {}.
The programs are in conda-forge's package, and the converter is in the source:
    conda install -c conda-forge llama.cpp
    git clone --depth 1 https://github.com/ggml-org/llama.cpp && export PATH="$PATH:$PWD/llama.cpp\""""


class Gguf:
    runtime, weights = "llama-server", "model.gguf"
    use = "```sh\nllama-server --model model.gguf --temp 0\nollama create tuned && ollama run tuned\n```"

    def __init__(self, folder: Path, quantize: str | None, described: Description, trust: bool) -> None:
        """It converts the vocabulary, which takes seconds, and tries the architecture before any merging."""
        if absent := [name for name in (*_PROGRAMS, _CONVERTER) if not shutil.which(name, os.F_OK)]:
            raise InputError(_INSTALL.format(wording.listed(absent)))
        import_extra("sentencepiece", "gguf", "--format gguf")
        shown = subprocess.run(["llama-quantize", "--help"], capture_output=True, text=True).stdout
        self.kind, kinds = (quantize or "F16").upper(), re.findall(r"\d+ +or +(\w+) +:", shown)
        if self.kind not in kinds:
            raise InputError(f'--quantize: there is no type "{quantize}". {suggest(self.kind, kinds)}')
        self.folder, self.setup, self.trust = folder, described.setup, trust
        self.chats = not all(use.is_plain_text for use in described.sources if use.role == "data")
        self._complete()
        self._run("llama-tokenize", "--model", self._converted("--vocab-only"), "--prompt", "a")

    def _complete(self) -> None:
        """Add what the converter reads, and an adapter's folder or transformers 5 leaves out."""
        folder, base, revision = self.folder, self.setup.model, self.setup.revision
        if not (folder / "config.json").is_file():
            with explained(base):
                config = AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=self.trust)
            config.save_pretrained(folder)
        if not (file := folder / "tokenizer.model").is_file():
            with suppress(OSError):
                shutil.copyfile(str(cached_file(base, file.name, revision=revision)), file)
        for script in () if self.trust else folder.glob("*.py"):  # The converter may run a tokenizer's code.
            script.unlink()
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=self.trust)
        added = {n: token.__getstate__() for n, token in self.tokenizer.added_tokens_decoder.items()}
        file = folder / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"added_tokens_decoder": added}))

    def convert(self) -> None:
        """Replace the whole model in the folder."""
        tokenizer, own = self.tokenizer, GenerationConfig.from_pretrained(self.folder).eos_token_id
        stops = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        stops = [token for token in dict.fromkeys(stops) if token is not None]
        # Servers add the BOS wherever the file says so, also to a chat that was trained without it.
        bos = tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""
        bos = bos if not self.chats or rendered(tokenizer, "a").startswith(bos) else ""
        values = [f"{key}_token_id=int:{n}" for key, n in zip(("eos", "eot", "eom"), stops, strict=False)]
        values.append(f"add_bos_token=bool:{json.dumps(bool(bos))}")
        whole = self._converted("--outtype", "f32" if self.kind in ("F32", "BF16") else "f16")
        for file in [file for file in self.folder.rglob("*") if file.is_file()]:
            file.unlink()
        overrides = [word for value in values for word in ("--override-kv", f"tokenizer.ggml.{value}")]
        self._run("llama-quantize", *overrides, whole, self.folder / self.weights, self.kind)
        (self.folder / "Modelfile").write_text(modelfile(tokenizer, stops, bos, self.chats), encoding="utf-8")

    def _converted(self, *flags: str) -> Path:
        file, title = (
            self.folder.with_name("whole.gguf"),
            f"--model-name={public_name(self.setup.model)} tuned",
        )
        script = str(shutil.which(_CONVERTER, os.F_OK))
        self._run(sys.executable, script, self.folder, "--outfile", file, title, *flags)
        return file

    def _run(self, *command: str | Path) -> None:
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}
        done = subprocess.run(command, env=offline, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            causes = re.findall(r"(?im)^.*(?:error|failed to quantize:).*", done.stderr) or [
                done.stderr[-500:]
            ]
            raise InputError(
                f"llama.cpp can't convert {wording.printable(self.setup.model)}: {causes[-1]}\nTry a newer "
                "llama.cpp, or a base model that it supports, as Llama, Qwen and SmolLM. --merge takes any."
            )

    @contextmanager
    def running(self, task: Task) -> Iterator[Any]:
        with llama_server(self.folder / self.weights, self.tokenizer, 2 * self.setup.max_length) as server:
            if self.chats:
                server.check_template()
            task.stand_in(server)
            yield task.base
