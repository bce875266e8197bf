from pathlib import Path

import pytest
from studies import small_study
from tiny import colour_rows, save_tiny_model, write_jsonl

import tunestream
from tunestream.finetune import search


def test_a_model_that_was_interrupted_leaves_no_reference_to_the_next(model_folder, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    pairs = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": "No."} for r in colour_rows(60)]
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    study = small_study(model_folder, tmp_path, task="dpo", data=data, budget="1x")
    other = save_tiny_model(tmp_path / "other", initializer_range=0.3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(search, "drive", interrupt)
        # A time budget has the model timed on a few pairs before the search.
        tunestream.run(study | {"model": other, "budget": "10m"}, progress=False)
    assert Path(study["out"], "reference.db").exists()
    after, fresh = (
        tunestream.run(study | {"out": out}, progress=False) for out in (study["out"], tmp_path / "new")
    )
    assert (after.base, after.best) == (fresh.base, fresh.best)
