import pytest
import torch
from tiny import tiny_config
from transformers import AutoModelForCausalLM, EarlyStoppingCallback, Trainer, TrainingArguments

from tunestream import InputError, tune
from tunestream.trainer import save_best, train
from tunestream.workers.execution import execute
from tunestream.workers.messages import Job


def make_trainer(folder, patience=None, tokens=384, **settings):
    torch.manual_seed(0)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(tokens, (22, 8))]
    model = AutoModelForCausalLM.from_config(tiny_config("gpt2"))  # It has dropout.
    usual = {"learning_rate": 0.01, "per_device_train_batch_size": 4, "num_train_epochs": 2, "use_cpu": True}
    arguments = TrainingArguments(folder, disable_tqdm=True, **usual | {"save_strategy": "no"} | settings)
    callbacks = [EarlyStoppingCallback(patience)] if patience else []
    # Rows of a few tokens only: the model first learns which, and then overfits.
    held_out = [{"input_ids": ids, "labels": ids} for ids in torch.randint(tokens, (4, 8))]
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=held_out, callbacks=callbacks)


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


BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
BY_STEPS = BY_EPOCH | {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 4, "save_steps": 4}
OVERFITS = {"tokens": 40, "num_train_epochs": 10, "learning_rate": 0.02}


def evaluations(trainer):
    return [(line["step"], line["eval_loss"]) for line in trainer.state.log_history if "eval_loss" in line]


@pytest.mark.parametrize(
    "settings",
    [
        BY_EPOCH | {"patience": 2, "eval_on_start": True},
        BY_STEPS | {"patience": 3, "save_total_limit": 1, "restore_callback_states_from_checkpoint": True},
        BY_EPOCH | {"num_train_epochs": 6, "lr_scheduler_type": "constant"},
        {"patience": 2, "eval_strategy": "epoch", "metric_for_best_model": "loss"},
    ],
    ids=["by epoch", "by steps", "the best model alone", "early stopping alone"],
)
def test_early_stopping_and_the_best_model_are_those_of_plain_train(settings, tmp_path):
    plain, trainers, saved = make_trainer(tmp_path, **OVERFITS | settings), [], None
    plain.train()
    last, total = plain.state.global_step, plain.state.max_steps
    assert min(evaluations(plain), key=lambda point: point[1])[0] < last
    assert (last < total) == ("patience" in settings)

    def objective(trial):
        trainers.append(make_trainer(tmp_path, **OVERFITS | settings))
        train(trial, trainers[-1])
        return 0.0

    # Two steps an update, so that some segments are empty. One pause falls on the stop itself.
    for stop in (2 * 5, 2 * 12, 2 * last - 15, 2 * last - 14, 2 * last - 1, 2 * total):
        outcome = execute(objective, Job(0, {}, 0, stop, 2 * total, saved), print)
        saved = outcome.checkpoint
        if outcome.state != "paused":
            break
    assert outcome.state == "finished" and bool(outcome.cause) == (last < total), outcome.cause
    assert evaluations(trainers[-1]) == evaluations(plain)
    torch.testing.assert_close(trainers[-1].model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


def test_a_study_charges_a_stopped_trial_its_steps_and_saves_its_best_model(tmp_path):
    def objective(trial):
        trainer = make_trainer(tmp_path, 1, **OVERFITS | BY_EPOCH | trial.params)
        train(trial, trainer)
        return trainer.evaluate()["eval_loss"]

    result = tune(objective, {"learning_rate": [0.02]}, steps=10, budget="1x")
    assert result.steps_spent < 10 and "Stopped early" in result.trials[0].cause
    save_best(result, tmp_path / "best")
    judge = make_trainer(tmp_path, **OVERFITS)
    judge.model = AutoModelForCausalLM.from_pretrained(tmp_path / "best")
    assert judge.evaluate()["eval_loss"] == result.best.value
    assert not list((tmp_path / "best").glob("tunestream*"))
