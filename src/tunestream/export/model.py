"""The winner as a folder of its own: a copy of best/, or merged into a stand-alone model."""

import filecmp
import glob
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tunestream.errors import InputError
from tunestream.report.card import model_card
from tunestream.store.disk import follow_umask, naming_a_full_disk
from tunestream.store.records import (
    Setup,
)
from tunestream.store.result import (
    Result,
    conclusion_of,
    description_of,
)

_STAGING = ".export-"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


def export_model(result: Result, to: Path | None, *, merge: bool, trust_remote_code: bool = False) -> Path:
    """The files are written aside and then moved in, so a failure leaves `to` as it was."""
    best = _best_folder(result)
    to = (to or best.with_name("merged")).expanduser().absolute()
    merge = merge and (best / _ADAPTER_FILES[0]).is_file()  # Anything else is a whole model already.
    _check_destination(best, to)
    with naming_a_full_disk(to), _staging(to) as place:
        new = Path(place, "model")
        shutil.copytree(best, new, ignore=shutil.ignore_patterns(*_ADAPTER_FILES) if merge else None)
        if merge:
            _merge(result, best, new, trust_remote_code)
        follow_umask(new)
        to.mkdir(exist_ok=True)
        _remove_weights(to)
        # study.yaml first: it marks the folder as this winner's, should the command be killed.
        for file in sorted(new.iterdir(), key=lambda file: file.name != "study.yaml"):
            if file.is_dir():
                shutil.copytree(file, to / file.name, dirs_exist_ok=True)
            else:
                shutil.move(file, to / file.name)
    return to


def _best_folder(result: Result) -> Path:
    assert result.path
    if result.metric and not description_of(result):
        raise InputError(
            f"{result.path} was made by tune(), which keeps your own objects and no model folder.\n"
            "Load them with tunestream.load(DIR).restore(model=...), or export the trials with --optuna."
        )
    if not conclusion_of(result).verdict or not (result.path / "best" / "study.yaml").is_file():
        fix = "Wait until it ends" if result.status == "running" else "Run the same command to finish it"
        raise InputError(f"The study in {result.path} has not written its model yet. {fix}.")
    return result.path / "best"


def _check_destination(best: Path, to: Path) -> None:
    if to.resolve().is_relative_to(best.resolve()):
        raise InputError(f"{to} is the study's own model, or lies in it. Choose another folder for --to.")
    if to.exists() and not to.is_dir():
        raise InputError(f"{to} is a file, and a model needs a folder. Choose another name for --to.")
    if not to.exists() or all(entry.name.startswith(_STAGING) for entry in to.iterdir()):
        return
    replay = to / "study.yaml"
    is_ours = to.resolve() == best.resolve().with_name("merged")
    if not (replay.is_file() and (is_ours or filecmp.cmp(replay, best / "study.yaml", shallow=False))):
        raise InputError(
            f"{to} holds files that are no export of this winner, so it is left as it is.\n"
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


def _merge(result: Result, best: Path, folder: Path, trust_remote_code: bool) -> None:
    # Leave to run a model's code comes from the user, never from a folder that they may have been sent.
    described = description_of(result)
    assert described
    if described.study.get("trust_remote_code") and not trust_remote_code:
        raise InputError(
            "This study ran the code that comes with its base model, and merging would run it again.\n"
            "If you trust that code, add --trust-remote-code."
        )
    name = json.loads((best / _ADAPTER_FILES[0]).read_text(encoding="utf-8"))["base_model_name_or_path"]
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise InputError(
            f"The base model is no longer in {name}.\n"
            f"Put it back, or correct base_model_name_or_path in {best / _ADAPTER_FILES[0]}."
        )
    from peft import PeftModel

    from tunestream.train.pretrained import quietly

    base = _load_base(name, described.setup, trust_remote_code)
    adapted = PeftModel.from_pretrained(base, str(best), torch_device="cpu")
    with quietly():
        adapted.merge_and_unload(safe_merge=True).save_pretrained(folder)
    if (settings := best / "generation_config.json").is_file():  # It has the stop tokens.
        shutil.copyfile(settings, folder / settings.name)
    (folder / "README.md").write_text(model_card(result, merged=True), encoding="utf-8")


def _load_base(name: str, setup: Setup, trust_remote_code: bool) -> Any:
    """As it was trained on: the same commit, the same number type, and for qlora the same rounding."""
    import torch
    from transformers import AutoConfig

    from tunestream.train.pretrained import explained, language_model_class
    from tunestream.train.quantisation import quantisation_options

    dtype = getattr(torch, setup.dtype)
    hub: dict[str, Any] = {"revision": setup.revision, "trust_remote_code": trust_remote_code}
    with explained(name):
        config = AutoConfig.from_pretrained(name, **hub)
        options = quantisation_options(config, setup.method, dtype, torch.device("cpu"))
        model = language_model_class(setup.multimodal).from_pretrained(
            name, dtype=dtype, use_kernels=False, **hub, **options
        )
        return model.dequantize() if "device_map" in options else model
