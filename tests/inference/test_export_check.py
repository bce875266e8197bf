"""An export that has lost the gain is an error, and the command for vLLM fits the adapter."""

import json
import os
import shlex
import shutil

import pytest
from peft import LoraModel
from tiny import colour_rows, write_jsonl

from tunestream.export.vllm import vllm_command
from tunestream.report.summary import print_summary
from tunestream.store.result import description_of


@pytest.fixture
def bad_merge(monkeypatch):
    monkeypatch.setattr(LoraModel, "merge_and_unload", lambda self, **_: self.unload())


def test_an_export_that_lost_the_gain_is_not_written(weak, tmp_path, command, request):
    export = ["export", weak.path, "--merge", "--to", tmp_path]
    assert "in transformers" in command(*export)[1]
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    request.getfixturevalue("bad_merge")
    err = command(*export, status=1)[1]
    assert (
        "lost the gain" in err and f"loss is {weak.base.test:.3f}, the original's {weak.best.test:.3f}" in err
    )
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    assert "held-out" not in command(*export, "--no-check")[1]


def test_a_trial_is_checked_against_itself(weak, tmp_path, command, bad_merge):
    assert (
        "lost the gain"
        in command("export", weak.path, "--trial", 0, "--merge", "--to", tmp_path, status=1)[1]
    )


def test_with_too_few_rows_or_none_the_export_is_written_with_a_warning(
    trained, tmp_path, command, bad_merge
):
    test = write_jsonl(tmp_path / "few.jsonl", colour_rows(3, seed=5))
    study = trained("few", test=str(test), train={"learning_rate": 0.003}).path
    assert "too few to tell" in command("export", study, "--merge")[1]
    test.unlink()
    assert "lost the gain" in command("export", study, "--merge", status=1)[1]  # On the validation rows.
    own = shutil.copy(study.parent / "train.jsonl", tmp_path / "own.jsonl")
    study = trained("gone", own).path
    os.remove(own)
    assert "not checked" in command("export", study, "--merge")[1] and (study / "merged/config.json").exists()


def test_the_printed_command_gives_vllm_the_rank_and_the_tokenizer(trained, model_folder, capsys):
    result = trained("rank 64", train={"lora_rank": 64})
    print_summary(result)
    [line], best = (
        [line for line in capsys.readouterr().out.splitlines() if "vllm serve" in line],
        result.path / "best",
    )
    assert shlex.split(line) == [
        *("vllm", "serve", str(model_folder), "--enable-lora", "--max-lora-rank", "64"),
        *("--lora-modules", f"tuned={best}", "--tokenizer", str(best), "--generation-config", str(best)),
    ]
    assert (
        f"vllm serve ./{model_folder.name} --enable-lora --max-lora-rank 64"
        in (best / "README.md").read_text()
    )


@pytest.mark.parametrize(
    ("settings", "rank"),
    [
        *[({"r": 4}, 8), ({"r": 24}, 32), ({"r": 300}, 320), ({"r": 600}, None), ({"use_dora": True}, None)],
        *[
            ({"trainable_token_indices": {"embed_tokens": [1]}}, None),
            ({"alpha_pattern": {"q_proj": 2}}, None),
        ],
        *[({"target_modules": ["query_key_value"]}, None), ({"target_modules": ["q_proj", "lm_head"]}, None)],
    ],
)
def test_the_rank_is_one_that_vllm_takes_and_what_it_would_get_wrong_has_no_command(
    settings, rank, weak, tmp_path
):
    config = json.loads((weak.path / "best/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
    command = vllm_command(description_of(weak), tmp_path, ".")
    assert f"--max-lora-rank {rank} " in command if rank else command is None
