import pytest
import torch
from tiny import tiny_config
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tunestream import InputError
from tunestream.trainer import train
from tunestream.workers.execution import execute
from tunestream.workers.messages import Job


def make_trainer(folder, **settings):
    torch.manual_seed(0)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(384, (22, 8))]
    model = AutoModelForCausalLM.from_config(tiny_config("gpt2"))  # It has dropout.
    usual = {"learning_rate": 0.01, "per_device_train_batch_size": 4, "num_train_epochs": 2, "use_cpu": True}
    arguments = TrainingArguments(folder, disable_tqdm=True, save_strategy="no", **usual | settings)
    return Trainer(model, arguments, train_dataset=rows)


@pytest.mark.parametrize(
    ("settings", "stops"),
    [
        ({}, [1, 25, 50, 51, 100]),
        ({"gradient_accumulation_steps": 4, "warmup_steps": 1}, [1, 2, 50, 75, 99, 100]),
    ],
    ids=["inside and between epochs", "fewer updates than steps"],
)
def test_a_paused_trainer_ends_with_the_weights_of_plain_train(settings, stops, tmp_path):
    plain, trainers, saved = make_trainer(tmp_path, **settings), [], None
    plain.train()

    def objective(trial):
        trainers.append(make_trainer(tmp_path, **settings))
        train(trial, trainers[-1])
        return trainers[-1].state.global_step

    for stop in stops:
        outcome = execute(objective, Job(0, {}, 0, stop, 100, saved), print)
        assert outcome.value == -(-stop * plain.state.max_steps // 100), outcome.cause
        saved = outcome.checkpoint
    torch.testing.assert_close(trainers[-1].model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert trainers[-1].args.output_dir == plain.args.output_dir
    assert not list(tmp_path.iterdir())


def test_a_trainer_shared_between_trials_is_refused(tmp_path):
    trainer = make_trainer(tmp_path)
    execute(lambda trial: train(trial, trainer) or 0.0, Job(0, {}, 0, 1, 100), print)
    with pytest.raises(InputError, match="inside the objective"):
        execute(lambda trial: train(trial, trainer), Job(1, {}, 0, 1, 100), print)
