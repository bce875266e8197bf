"""TRL's and transformers' trainers, set up for a CPU as well as we know how, on our token ids."""

import ctypes
import tempfile
import time
import warnings

import torch
import transformers
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig, get_peft_model
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer


def tune_process():
    """What our own loop does for itself: no denormals, and no memory handed back between steps."""
    torch.set_flush_denormal(True)
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(-3, 2**30)
    mallopt(-1, 2**31 - 1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    disable_progress_bars()


def arguments(batch_size, micro_batch, **others):
    return {
        "output_dir": tempfile.mkdtemp(),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": batch_size // micro_batch,
        "num_train_epochs": 1,
        "learning_rate": 2e-4,
        "optim": "adamw_torch_fused",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "dataloader_pin_memory": False,
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | others


def tokenizer_of(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def language_model(model, rank=16, dtype=torch.float32):
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, use_cache=False)
    return get_peft_model(base, LoraConfig("CAUSAL_LM", r=rank, lora_alpha=32, target_modules="all-linear"))


def labelled_tokens(examples):
    return Dataset.from_list(
        [{"input_ids": e.tokens.ids.tolist(), "labels": e.tokens.labels().tolist()} for e in examples]
    )


def sft(model, examples, batch_size, micro_batch, dtype=torch.float32, validation=None, **options):
    settings = SFTConfig(**arguments(batch_size, micro_batch, max_length=None, **options))
    data = {"train_dataset": labelled_tokens(examples), "eval_dataset": validation}
    return SFTTrainer(
        language_model(model, dtype=dtype), settings, **data, processing_class=tokenizer_of(model)
    )


class _TokenisedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


def dpo(model, examples, batch_size, micro_batch):
    """The reference log-probabilities are computed here, before the clock starts."""
    rows = [
        {
            "prompt_ids": e.tokens.ids[: (start := int(e.tokens.trained.argmax()))].tolist(),
            "chosen_ids": e.tokens.ids[start:].tolist(),
            "rejected_ids": e.rejected.ids[start:].tolist(),
        }
        for e in examples
    ]
    settings = DPOConfig(**arguments(batch_size, micro_batch, precompute_ref_log_probs=True))
    return _TokenisedDPOTrainer(
        language_model(model),
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer_of(model),
    )


def classify(model, examples, batch_size, micro_batch, *, labels, **options):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=len(labels))
    adapted = get_peft_model(base, LoraConfig("SEQ_CLS", r=16, lora_alpha=32, target_modules="all-linear"))
    rows = [{"input_ids": e.tokens.ids.tolist(), "labels": labels.index(e.label)} for e in examples]
    settings = transformers.TrainingArguments(**arguments(batch_size, micro_batch, **options))
    return transformers.Trainer(
        adapted, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer_of(model)
    )


class _Clock(transformers.TrainerCallback):
    began = ended = None

    def on_step_begin(self, *_, **__):
        self.began = self.began or time.perf_counter()

    def on_step_end(self, *_, **__):
        self.ended = time.perf_counter()


def seconds_to_train(trainer):
    """From the start of the first step to the end of the last: no set-up is counted."""
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock := _Clock())
    trainer.train()
    return clock.ended - clock.began
