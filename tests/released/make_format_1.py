"""Made the studies in format-1/, with release 0.1.0. It is kept as a record: never make them again.

Run from the repository's root: PYTHONPATH=tests python tests/released/make_format_1.py
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from objectives import interrupt_at, tune
from tiny import colour_rows, save_tiny_model, write_jsonl

import tunestream

STUDY = """\
model: model
data: colours.jsonl
device: cpu
train: {length: 1k tokens, lora_rank: 2}
budget: 2x
out: study
"""

if __name__ == "__main__":
    # Elsewhere, since a study records the paths that it was made at.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "format-1")
        os.environ["TUNESTREAM_CACHE"] = os.path.join(scratch, "cache")
        with suppress(KeyboardInterrupt):
            tune(interrupt_at(5), budget="3x", out=folder / "tune")
        save_tiny_model(folder / "run" / "model", hidden_size=8, intermediate_size=8, num_hidden_layers=1)
        write_jsonl(folder / "run" / "colours.jsonl", colour_rows(60))
        (folder / "run" / "study.yaml").write_text(STUDY)
        tunestream.run(folder / "run" / "study.yaml")
        remade = shutil.ignore_patterns("report.html", "best", ".lock")
        shutil.copytree(folder, Path(__file__).with_name("format-1"), ignore=remade)
