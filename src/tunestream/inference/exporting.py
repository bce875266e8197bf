"""`export`: the winner's model or a trial's, as it was saved, merged, or in another format."""

import logging
import shutil
from pathlib import Path
from typing import Any

from tunestream.errors import InputError
from tunestream.export import model
from tunestream.export.card import markdown_table, model_card
from tunestream.inference.stored_study import StoredStudy
from tunestream.inference.trial import save_trial, trial_card, trial_facts
from tunestream.verdict.tables import Table

logger = logging.getLogger("tunestream")


def export(
    study: StoredStudy, to: Path | None, trial: int | None, format: str, quantize: str | None, checks: bool
) -> tuple[Path, Table]:
    """The folder, and the check's scores. `format` may be "merged", or empty for a plain copy."""
    result, described, own = study.result, study.described, study.task.export_format
    converted, merges = format.replace("merged", ""), bool(format) and study.task.saves_adapter(described)
    if converted not in ("", own) or (quantize and not converted):
        fix = f"Use --format {own}, or --merge alone" if own else "Use --merge alone"
        raise InputError(
            f"A model for {study.task.title} can't be exported as {converted or quantize}. {fix}."
        )
    if merges or converted:
        model.check_trust(described, study.is_trusted)
    if trial is None:
        name, mark = format or "merged", model.replay_file(study.best, converted)
    else:
        name, mark = (
            f"trial-{trial}" + f"-{format}" * bool(merges or converted),
            trial_facts(study, trial, converted),
        )
    to, table = (to or study.path / name).expanduser().absolute(), Table()
    with model.exporting(to, study.path / name, mark) as folder:
        if trial is not None:
            study.best = save_trial(study, trial, folder.with_name("trial"))
        shutil.copytree(study.best, folder, dirs_exist_ok=True)
        model.add_prompts(result, described, folder)
        form = _converted(study, folder, converted, quantize, merges)
        model.hide_local_base(described, folder)
        if format and checks:
            from tunestream.inference.export_check import check

            table = check(study, form, folder)
        use = form.use if form else ""
        card = (
            model_card(result, folder, True, use) if trial is None else trial_card(study, trial, folder, use)
        )
        card += f"\n## This export\n\n{markdown_table(table)}\n" if table else ""
        (folder / "README.md").write_text(card, encoding="utf-8")
    return to, table


def _converted(study: StoredStudy, folder: Path, format: str, quantize: str | None, merges: bool) -> Any:
    """The `Gguf` or the `Onnx` that can run `folder` afterwards. Making one refuses what it can't take."""
    form: Any = None
    if format == "gguf":
        from tunestream.export.gguf_format import Gguf

        form = Gguf(folder, quantize, study.described, study.is_trusted)
    elif format == "onnx":
        from tunestream.export.onnx_format import Onnx

        form = Onnx(folder, quantize, lambda: study.task(study.load_best(), study.encoder(), study.facts))
    if merges:
        model.merge_adapter(study.described, folder)
    if form:
        logger.info(f"Converting the model to {format.upper()}.")
        form.convert()
    return form
