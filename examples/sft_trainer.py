"""A TRL script that pauses and resumes: python sft_trainer.py MODEL DATA.jsonl OUT"""

import sys

from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import tunestream
import tunestream.trainer

model, data, out = sys.argv[1:]
rows = load_dataset("json", data_files=data, split="train").train_test_split(0.1, seed=0)


def objective(trial):
    trainer = SFTTrainer(
        model,
        SFTConfig(out, learning_rate=trial.params["lr"], num_train_epochs=1, bf16=False, seed=trial.seed),
        train_dataset=rows["train"],
        eval_dataset=rows["test"],
        peft_config=LoraConfig(r=trial.params["rank"], target_modules="all-linear"),
    )
    tunestream.trainer.train(trial, trainer)  # In place of trainer.train().
    return trainer.evaluate()["eval_loss"]


space = {"lr": {"low": 1e-5, "high": 1e-2, "log": True}, "rank": [8, 16, 64]}

if __name__ == "__main__":
    result = tunestream.tune(objective, space, steps=10, budget="3x", out=f"{out}/study")
    tunestream.trainer.save_best(result, f"{out}/adapter")
    print(result)
