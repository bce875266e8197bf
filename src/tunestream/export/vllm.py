"""The command that serves a saved adapter with vLLM."""

import json
import shlex
from pathlib import Path

from tunestream.store.records import Description

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""What --max-lora-rank takes."""
_NOT_PLAIN = ("use_dora", "trainable_token_indices", "rank_pattern", "alpha_pattern", "target_parameters")
_NOT_ADAPTED = {"c_attn", "query_key_value", "embed_out", "lm_head"}
"""vLLM has no LoRA for GPT-2, GPT-NeoX, BLOOM or Falcon, and for the output layers of only some others."""


def vllm_command(described: Description, folder: Path, shown: str, base: str | None = None) -> str | None:
    """None where vLLM would refuse the adapter in `folder`, or compute something else, so it must be merged.

    `shown` is how the command names the folder. vLLM takes no template or stop tokens from an adapter.
    """
    config, setup = json.loads((folder / "adapter_config.json").read_bytes()), described.setup
    rank = next((rank for rank in _RANKS if rank >= config["r"]), None)
    layers = {name.rpartition(".")[2] for name in config["target_modules"] or ()}
    is_plain = setup.method == "lora" and config["task_type"] == "CAUSAL_LM" and not layers & _NOT_ADAPTED
    if not rank or not is_plain or any(map(config.get, _NOT_PLAIN)):
        return None
    words = [
        "vllm",
        "serve",
        base or setup.model,
        *(["--revision", setup.revision] if setup.revision else []),
    ]
    words += ["--trust-remote-code"] * bool(described.study.get("trust_remote_code"))
    words += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={shown}"]
    return shlex.join([*words, "--tokenizer", shown, "--generation-config", shown])
