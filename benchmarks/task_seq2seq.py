"""The jobs of tasks.py for encoder-decoders, which mend disfluent questions, and their peer."""

import json
from functools import partial

from task_jobs import Job, drawn
from task_peers import TextPeer


def disfl_qa(sizes, seed, folder):
    def read(name):
        rows = json.loads((folder / "disfl-qa" / name).read_text()).values()
        return [
            {"prompt": row["disfluent"], "completion": row["original"]} for row in rows if row["disfluent"]
        ]

    return drawn(read("train.json"), read("test.json"), sizes, seed, "completion")


class Seq2Seq(TextPeer):
    """`Seq2SeqTrainer`, with batches of like lengths. The score is the mean loss of the answers' tokens."""

    def load(self, folder=None):
        from transformers import AutoModelForSeq2SeqLM

        return AutoModelForSeq2SeqLM.from_pretrained(folder or self.name)

    def encoded(self, row):
        return dict(self.tokenizer(row["prompt"], text_target=row["completion"], truncation=True))

    def trainer(self, model, **settings):
        from datasets import Dataset
        from transformers import DataCollatorForSeq2Seq, Seq2SeqTrainer, Seq2SeqTrainingArguments

        arguments = self.arguments(train_sampling_strategy="group_by_length", **settings)
        return Seq2SeqTrainer(
            model,
            Seq2SeqTrainingArguments(**arguments),
            DataCollatorForSeq2Seq(self.tokenizer),
            Dataset.from_list([self.encoded(row) for row in self.rows["train"]]),
        )

    def score(self, model, split):
        import torch
        from transformers import DataCollatorForSeq2Seq

        rows, total = sorted(map(self.encoded, self.rows[split]), key=lambda row: len(row["input_ids"])), 0
        for start in range(0, len(rows), 16):
            batch = DataCollatorForSeq2Seq(self.tokenizer)(rows[start : start + 16])
            with torch.no_grad():
                total += model.eval()(**batch).loss.item() * int((batch["labels"] != -100).sum())
        return total / sum(len(row["labels"]) for row in rows)


def job(model, sizes, seed):
    return Job("sft", model, partial(disfl_qa, sizes, seed), Seq2Seq, "loss", sign=-1)


JOBS = {
    "seq2seq-dev": job("google/flan-t5-small", (64, 64, 4), 0),
    "seq2seq-bart-dev": job("facebook/bart-base", (64, 64, 4), 0),
    "seq2seq": job("google-t5/t5-small", (48, 32, 200), 1),
}
