"""A study's model as a folder of its own: a copy of best/, or merged into a stand-alone model."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunestream import wording
from tunestream.config.load import read_yaml, to_yaml
from tunestream.errors import InputError
from tunestream.export.card import public_name, stand_in_for_base
from tunestream.export.prompts import left_to_the_caller, prompts_of
from tunestream.store.disk import follow_umask, naming_a_full_disk
from tunestream.store.records import Description
from tunestream.store.result import Result, conclusion_of, description_of
from tunestream.tasks import task_named
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.train.served_template import carry_prompts

logger = logging.getLogger("tunestream")

_ADAPTER = "adapter_config.json"


def best_folder(result: Result) -> Path:
    assert result.path
    if result.metric and not description_of(result):
        raise InputError(
            f"{result.path} is a study of tune() or of sweep, which writes no model folder.\n"
            "Get tune()'s objects with tunestream.load(DIR).restore(...). A sweep's files are in DIR/trials."
        )
    if not conclusion_of(result).verdict or not (result.path / "best" / "study.yaml").is_file():
        fix = "Wait until it ends" if result.status == "running" else "Run the same command to finish it"
        raise InputError(f"The study in {result.path} has not written its model yet. {fix}.")
    return result.path / "best"


def check_trust(described: Description, trust_remote_code: bool) -> None:
    """Leave to run a model's code comes from the user, never from a folder that they may have been sent."""
    if described.study.get("trust_remote_code") and not trust_remote_code:
        raise InputError(
            "This study ran the code that comes with its base model, and loading that would run it again.\n"
            "If you trust that code, add --trust-remote-code."
        )


def missing_base(model: str) -> str | None:
    """What to tell the user, if the base model was in a folder that is gone."""
    if not os.path.isabs(model) or os.path.isdir(model):
        return None
    return (
        f"The base model is no longer in {model}.\n"
        "Put it back. If the project has moved, run the study's command again, which trains nothing."
    )


def replay_file(best: Path, format: str) -> tuple[str, str]:
    """The name and the text. The hash tells apart two studies that differ only in their folders."""
    digest = hashlib.sha256((best / "study.yaml").read_bytes()).hexdigest()[:16]
    return "study.yaml", (
        "# Trains the winner again, with the files that it names beside it: tunestream run study.yaml\n"
        f"# Winner {digest}{format and f', as {format}'}\n"
    ) + to_yaml(_without_folders(read_yaml(best / "study.yaml", "study file")))


def _without_folders(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_folders(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item, key) for item in value]
    if not isinstance(value, str) or key in (*TEMPLATE_KEYS, "system", "pattern"):
        return value
    if key == "model" and os.path.isabs(value):
        return f"./{public_name(value)}"
    return public_name(value) or value if os.path.isabs(value) or key == "path" else value


@contextmanager
def exporting(to: Path, own: Path, mark: tuple[str, str]) -> Iterator[Path]:
    """Gives a folder to save a model into, and then hands that over. A failure changes no file in `to`.
    Whatever is put beside that folder is removed.

    `mark` is a file's name and content, by which an earlier export of the same model is known. `own` is the
    export's usual place in the study's folder, where any content will do.
    """
    work, name, content = to / ".export", mark[0], mark[1].encode()
    new = work / "model"
    is_own = to.resolve() == own.resolve()
    is_earlier = (to / name).is_file() and (is_own or (to / name).read_bytes() == content)
    is_taken = to.is_dir() and not is_earlier and any(entry != work for entry in to.iterdir())
    if is_taken or to.resolve().is_relative_to(own.with_name("best").resolve()):
        raise InputError(f"{to} holds other files, so it is left as it is. Give --to a new or empty folder.")
    shutil.rmtree(work, ignore_errors=True)  # Of an export that was killed.
    try:
        new.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot write in {to}: {error.strerror}. Choose another --to.") from None
    try:
        with naming_a_full_disk(to):
            yield new
            follow_umask(new)
            (new / name).unlink(missing_ok=True)
            (to / name).write_bytes(content)  # First, should the command be killed.
            _remove_weights(to)
            for file in [file for file in new.rglob("*") if file.is_file()]:
                os.renames(file, to / file.relative_to(new))
    finally:
        shutil.rmtree(work, ignore_errors=True)


def add_prompts(result: Result, described: Description, folder: Path) -> None:
    carry_prompts(folder, prompts_of(result, described)[0])
    if left := left_to_the_caller(result, described):
        logger.warning(
            f"The exported model can't add the study's {' and '.join(left)} to a bare message. "
            "Put in the words that its README.md lists, or it will answer worse than it scored."
        )


def hide_local_base(described: Description, folder: Path) -> None:
    if (file := folder / _ADAPTER).is_file() and (base := stand_in_for_base(described)):
        config = json.loads(file.read_bytes()) | {"base_model_name_or_path": base}
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")
        logger.info("The adapter doesn't say where its base model lies. Its README.md shows how to load it.")


def _remove_weights(folder: Path) -> None:
    """transformers would apply an adapter that is left beside merged weights a second time."""
    names = ("adapter_model.safetensors", "config.json", "model.safetensors*", "model-*-of-*.safetensors")
    for file in [file for pattern in (_ADAPTER, "model.onnx.data", *names) for file in folder.glob(pattern)]:
        file.unlink()


def merge_adapter(described: Description, folder: Path) -> None:
    """The base model is loaded as for training: the same commit and type, and for qlora the same rounding.

    The result is in float32, since much of an update is smaller than a step between two numbers of 16 bits.
    """
    name = json.loads((folder / _ADAPTER).read_bytes())["base_model_name_or_path"]
    if fault := missing_base(name):
        raise InputError(fault)
    logger.info(f"Merging the adapter into {wording.printable(name)}.")
    import torch
    import transformers

    from tunestream.train.pretrained import explained, quietly, with_built_in_kernels
    from tunestream.train.quantisation import forget_packing, preload_bitsandbytes, quantisation_options
    from tunestream.train.targets import untie

    preload_bitsandbytes()
    from peft import PeftModel

    setup, kind = described.setup, getattr(transformers, task_named(described.variant).auto_class(described))
    dtype, trust = getattr(torch, setup.dtype), bool(described.study.get("trust_remote_code"))
    hub: dict[str, Any] = {"revision": setup.revision, "trust_remote_code": trust}
    with explained(name):
        config = with_built_in_kernels(transformers.AutoConfig.from_pretrained(name, **hub))
        options = quantisation_options(config, setup.method, dtype, torch.device("cpu"))
        base = kind.from_pretrained(name, config=config, dtype=dtype, use_kernels=False, **hub, **options)
        base = base.dequantize() if "device_map" in options else base
    if options:
        forget_packing(base)
    adapted = PeftModel.from_pretrained(base.float(), folder, torch_device="cpu")
    if hasattr(adapted.get_output_embeddings(), "lora_A"):
        untie(base)
    merged = adapted.merge_and_unload(safe_merge=True)
    stop_tokens = {file: file.read_bytes() for file in folder.glob("generation_config.json")}
    _remove_weights(folder)
    with quietly():
        merged.save_pretrained(folder)
    for file, content in stop_tokens.items():  # The study's, in place of the base model's.
        file.write_bytes(content)
