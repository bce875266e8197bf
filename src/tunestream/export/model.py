"""A study's model as a folder of its own: a copy of best/, or merged into a stand-alone model."""

import glob
import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunestream import wording
from tunestream.config.load import read_yaml, to_yaml
from tunestream.errors import InputError
from tunestream.export.card import model_card, public_name, stand_in_for_base
from tunestream.export.prompts import left_to_the_caller, prompts_of
from tunestream.store.disk import follow_umask, naming_a_full_disk
from tunestream.store.records import Description
from tunestream.store.result import Result, conclusion_of, description_of
from tunestream.tasks import task_named
from tunestream.text.shapes.detection import TEMPLATE_KEYS
from tunestream.train.served_template import carry_prompts

logger = logging.getLogger("tunestream")

_STAGING = ".export-"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def export_model(result: Result, to: Path | None, *, merge: bool, trust_remote_code: bool = False) -> Path:
    best, described = best_folder(result), description_of(result)
    assert described
    merge = merge and (best / _ADAPTER_FILES[0]).is_file()  # Anything else is a whole model already.
    if merge:
        check_trust(described, trust_remote_code)
    own, replay = best.with_name("merged"), _public_replay(best / "study.yaml")
    to = (to or own).expanduser().absolute()
    with staged(to, own, "study.yaml", replay) as new:
        shutil.copytree(best, new, dirs_exist_ok=True, ignore=shutil.ignore_patterns("study.yaml"))
        if merge:
            merge_adapter(described, new, best / _ADAPTER_FILES[0])
        hand_over(result, described, new)
        (new / "README.md").write_text(model_card(result, merged=merge, exported=True), encoding="utf-8")
    return to


def hand_over(result: Result, described: Description, folder: Path) -> None:
    """Make a saved model fit for others: with the study's prompts, and without the user's folders."""
    carry_prompts(folder, prompts_of(result, described)[0])
    if left := left_to_the_caller(result, described):
        logger.warning(
            f"The exported model can't add the study's {' and '.join(left)} to a bare message. "
            "Put in the words that its README.md lists, or it will answer worse than it scored."
        )
    if (file := folder / _ADAPTER_FILES[0]).is_file() and (base := stand_in_for_base(described)):
        config = json.loads(file.read_bytes()) | {"base_model_name_or_path": base}
        file.write_text(json.dumps(config, indent=2), encoding="utf-8")
        logger.info("The adapter doesn't say where its base model lies. Its README.md shows how to load it.")


def _public_replay(file: Path) -> bytes:
    """Its hash tells apart two studies that differ only in their folders."""
    header = (
        "# Trains the winner again, with the files that it names beside it: tunestream run study.yaml\n"
        f"# Winner {hashlib.sha256(file.read_bytes()).hexdigest()[:16]}\n"
    )
    return (header + to_yaml(_without_folders(read_yaml(file, "study file", "")))).encode()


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
def staged(to: Path, own: Path, mark: str, content: bytes) -> Iterator[Path]:
    """A folder to write a model into. Its files are then moved in, so a failure leaves `to` as it was.

    The file `mark`, with `content`, shows that a folder holds an earlier export of the same model. `own` is
    the export's usual place in the study's folder, where any such file will do.
    """
    _check_destination(to, own, mark, content)
    with naming_a_full_disk(to), _staging(to) as place:
        (new := Path(place, "model")).mkdir()
        (new / mark).write_bytes(content)
        yield new
        follow_umask(new)
        to.mkdir(exist_ok=True)
        _remove_weights(to)
        # The mark first, should the command be killed.
        for file in sorted(new.iterdir(), key=lambda file: file.name != mark):
            if file.is_dir():
                shutil.copytree(file, to / file.name, dirs_exist_ok=True)
            else:
                shutil.move(file, to / file.name)


def best_folder(result: Result) -> Path:
    assert result.path
    if (result.path / "repeat.sh").is_file() and result.best:
        raise InputError(
            f"{result.path} is a sweep, whose models are as its command saved them.\n"
            f"The winner's folder is {result.path / 'trials' / str(result.best.trial)}."
        )
    if result.metric and not description_of(result):
        raise InputError(
            f"{result.path} was made by tune(), which keeps your own objects and no model folder.\n"
            "Load them with tunestream.load(DIR).restore(model=...), or export the trials with --optuna."
        )
    if not conclusion_of(result).verdict or not (result.path / "best" / "study.yaml").is_file():
        fix = "Wait until it ends" if result.status == "running" else "Run the same command to finish it"
        raise InputError(f"The study in {result.path} has not written its model yet. {fix}.")
    return result.path / "best"


def _check_destination(to: Path, own: Path, mark: str, content: bytes) -> None:
    if to.resolve().is_relative_to(own.with_name("best").resolve()):
        raise InputError(f"{to} is the study's own model, or lies in it. Choose another folder for --to.")
    if to.exists() and not to.is_dir():
        raise InputError(f"{to} is a file, and a model needs a folder. Choose another name for --to.")
    if not to.exists() or all(entry.name.startswith(_STAGING) for entry in to.iterdir()):
        return
    if not ((to / mark).is_file() and (to.resolve() == own.resolve() or (to / mark).read_bytes() == content)):
        raise InputError(
            f"{to} holds files that are no export of this model, so it is left as it is.\n"
            "Choose a new or empty folder for --to."
        )


def _staging(to: Path) -> "tempfile.TemporaryDirectory[str]":
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        prefix = f"{_STAGING}{to.name}-"
        for left in (*to.glob(f"{_STAGING}*"), *to.parent.glob(glob.escape(prefix) + "?" * 8)):
            shutil.rmtree(left, ignore_errors=True)  # By an export that was killed.
        return tempfile.TemporaryDirectory(prefix=prefix, dir=to if to.is_dir() else to.parent)
    except OSError as error:
        raise InputError(f"Cannot write in {to.parent}: {error.strerror}. Choose another --to.") from error


def _remove_weights(folder: Path) -> None:
    """Of an earlier export: transformers would apply an adapter left here to the merged weights again."""
    for pattern in (*_ADAPTER_FILES, "config.json", "model.safetensors*", "model-*-of-*.safetensors"):
        for file in folder.glob(pattern):
            file.unlink()


def check_trust(described: Description, trust_remote_code: bool) -> None:
    """Leave to run a model's code comes from the user, never from a folder that they may have been sent."""
    if described.study.get("trust_remote_code") and not trust_remote_code:
        raise InputError(
            "This study ran the code that comes with its base model, and loading that would run it again.\n"
            "If you trust that code, add --trust-remote-code."
        )


def merge_adapter(described: Description, folder: Path, origin: Path | None = None) -> None:
    """Replace the adapter in `folder` with a whole model. `origin` is the file that names its base model.

    It is in float32, since much of an update is smaller than a step between two numbers of 16 bits.
    """
    name = json.loads((folder / _ADAPTER_FILES[0]).read_text(encoding="utf-8"))["base_model_name_or_path"]
    if Path(name).is_absolute() and not Path(name).is_dir():
        other_fix = f", or correct base_model_name_or_path in {origin}" if origin else ""
        raise InputError(f"The base model is no longer in {name}.\nPut it back{other_fix}.")
    logger.info(f"Merging the adapter into {wording.printable(name)}.")
    from tunestream.train.pretrained import quietly
    from tunestream.train.quantisation import preload_bitsandbytes

    preload_bitsandbytes()
    from peft import PeftModel

    base = _load_base(name, described).float()
    merged = PeftModel.from_pretrained(base, str(folder), torch_device="cpu").merge_and_unload(
        safe_merge=True
    )
    settings = folder / "generation_config.json"
    with_stop_tokens = settings.read_bytes() if settings.is_file() else None
    _remove_weights(folder)
    with quietly():
        merged.save_pretrained(folder)
    if with_stop_tokens:
        settings.write_bytes(with_stop_tokens)


def _load_base(name: str, described: Description) -> Any:
    """As it was trained on: the same commit, the same number type, and for qlora the same rounding."""
    import torch
    import transformers

    from tunestream.train.pretrained import explained, with_built_in_kernels
    from tunestream.train.quantisation import quantisation_options

    setup, kind = described.setup, getattr(transformers, task_named(described.task).auto_class(described))
    dtype, trust = getattr(torch, setup.dtype), bool(described.study.get("trust_remote_code"))
    hub: dict[str, Any] = {"revision": setup.revision, "trust_remote_code": trust}
    with explained(name):
        config = with_built_in_kernels(transformers.AutoConfig.from_pretrained(name, **hub))
        options = quantisation_options(config, setup.method, dtype, torch.device("cpu"))
        model = kind.from_pretrained(name, config=config, dtype=dtype, use_kernels=False, **hub, **options)
        return model.dequantize() if "device_map" in options else model
