"""`tunestream init --from`."""

from pathlib import Path

import pytest
from tiny import colour_rows, write_jsonl

import tunestream
from tunestream.cli import main
from tunestream.config.load import load_study

TRL = """
model_name_or_path: MODEL
datasets:
  - {path: json, data_files: rows.jsonl}
use_peft: true
lora_r: 4
lora_alpha: 8
lora_target_modules: [q_proj, o_proj]
learning_rate: 2e-4
per_device_train_batch_size: 2
gradient_accumulation_steps: 3
num_train_epochs: 2
warmup_steps: 0.1
lr_scheduler_type: cosine
max_length: 128
neftune_noise_alpha: 5
hub_token: hf_secret
output_dir: out
"""
AXOLOTL = """
base_model: MODEL
datasets:
  - path: rows.jsonl
    ds_type: json
    type: {field_instruction: prompt, field_output: completion, format: "Q: {instruction}"}
    shards: 2
adapter: lora
lora_r: 4
lora_alpha: 8
lora_target_modules: [q_proj, o_proj]
learning_rate: 0.0002
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 2
warmup_ratio: 0.1
lr_scheduler: cosine
optimizer: adamw_bnb_8bit
sequence_len: 128
wandb_project:
"""
TORCHTUNE = """
home: MODEL
model:
  _component_: torchtune.models.llama3.lora_llama3_8b
  lora_attn_modules: [q_proj, output_proj]
  apply_lora_to_mlp: False
  lora_rank: 4
  lora_alpha: 8
tokenizer: {max_seq_len: 128}
checkpointer: {checkpoint_dir: "${home}/original/"}
dataset:
  _component_: torchtune.datasets.instruct_dataset
  source: json
  data_files: rows.jsonl
  column_map: {input: prompt, output: completion}
  train_on_input: true
optimizer: {_component_: torch.optim.AdamW, lr: 2e-4, amsgrad: true}
lr_scheduler:
  _component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup
  num_warmup_steps: 2
batch_size: 2
gradient_accumulation_steps: 3
epochs: 2
max_steps_per_epoch: 10
"""


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", colour_rows(30))

    def convert(text, *flags):
        Path("config.yaml").write_text(text)
        return main(["init", "--from", "config.yaml", "--to", "studies/study.yaml", *flags])

    return convert


def left():
    return Path("studies/study.yaml").read_text().partition("# Not carried over:")[2]


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (TRL, ["neftune_noise_alpha", "hub_token", "output_dir"]),
        (AXOLOTL, ["datasets.0.shards", "optimizer", "wandb_project"]),
        (TORCHTUNE, ["optimizer.amsgrad", "dataset.train_on_input", "max_steps_per_epoch"]),
    ],
    ids=["trl", "axolotl", "torchtune"],
)
def test_one_recipe_gives_one_study_whichever_trainer_it_is_for(init, model_folder, capsys, text, keys):
    assert init(text.replace("MODEL", str(model_folder))) == 0
    assert all(key in left() for key in keys) and "lora" not in left() and "rate" not in left()
    assert "hf_secret" not in capsys.readouterr().out
    assert main(["run", "studies/study.yaml", "--budget", "1x", "--out", "run"]) == 0
    result = tunestream.load("run")
    expected = {"learning_rate": 2e-4, "batch_size": 6, "lora_rank": 4, "lora_alpha": 8, "warmup": 0.1}
    assert (expected | {"schedule": "cosine"}).items() <= result.default.params.items()
    train = load_study("studies/study.yaml").train
    assert (train.lora_targets, train.max_length, str(train.length)) == (
        ["q_proj", "o_proj"],
        128,
        "2 epochs",
    )

    assert main(["run", "config.yaml"]) == 2
    assert "tunestream init --from config.yaml" in capsys.readouterr().err


def test_a_grpo_configuration_brings_its_rewards_and_counts_prompts(init, capsys):
    Path("mine.py").write_text("def short(completions, **_): ...")
    text = "model_name_or_path: a/b\ndataset_name: c/d\nnum_generations: 4\nbeta: 0.04\ntemperature: 0.8\n"
    text += "per_device_train_batch_size: 8\ngradient_accumulation_steps: 3\nmax_completion_length: 64\n"
    assert init(text) == 2 and "--reward" in capsys.readouterr().err
    text += "reward_funcs: [think_format_reward, cosine, mine.short]\nreward_weights: [1, 2, 0.5]\n"
    text += "dataset_prompt_column: problem\nsystem_prompt: Think.\n"
    assert init(text + "loss_type: dr_grpo\ntop_p: 0.9\nscale_rewards: false") == 0
    study = load_study("studies/study.yaml")
    assert (study.data[0].prompt, study.data[0].system) == ("{problem}", "Think.")
    assert study.train.fixed == {"batch_size": 6, "group_size": 4, "temperature": 0.8, "kl_weight": 0.04}
    assert (study.task, study.metric.max_new_tokens) == ("grpo", 64)
    assert [(reward.name, reward.weight) for reward in study.reward] == [
        ("trl.rewards:think_format_reward", 1),
        (f"{Path('mine.py').resolve()}:short", 0.5),
    ]
    assert all(key in left() for key in ("cosine", "weight 2", "loss_type", "top_p", "always scaled"))


def test_preferences_hub_splits_and_values_that_do_not_fit(init):
    text = "model_name_or_path: a/b\ndataset_name: c/d\ndataset_config: e\neval_strategy: epoch\nbeta: 0.2\n"
    assert init(text + "optim: adafactor\nwarmup_steps: 50\nlearning_rate: high\nlora_r: 8") == 0
    study = load_study("studies/study.yaml")
    assert (study.task, study.train.method, study.train.fixed) == ("dpo", "full", {"beta": 0.2})
    assert (study.data[0].load, study.validation[0].load) == ({"name": "e"}, {"name": "e", "split": "test"})
    assert all(key in left() for key in ("optim", "warmup_steps", "learning_rate", "lora_r"))


def test_flags_supply_what_the_configuration_lacks(init, capsys):
    assert init("num_train_epochs: 1", "--data", "rows.jsonl") == 2 and "--model" in capsys.readouterr().err
    assert init("num_train_epochs: 1", "--data", "rows.jsonl", "--model", "a/b", "--text", "{prompt}") == 0
    [source] = load_study("studies/study.yaml").data
    assert (source.path, source.text) == (str(Path("rows.jsonl").absolute()), "{prompt}")


@pytest.mark.parametrize(
    "text",
    ["base_model: a/b\nrl: grpo", "model_name_or_path: a\nreward_model_name_or_path: r", "lr: 1", "[]"],
)
def test_what_the_built_in_loop_cannot_train_is_sent_to_sweep(init, capsys, text):
    assert init(text) == 2 and "tunestream sweep" in capsys.readouterr().err
    assert not Path("studies").exists()
