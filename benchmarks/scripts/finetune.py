"""An ordinary training script: LoRA on pythia-14m with transformers and peft, evaluated 10 times."""

import argparse
import csv
import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

parser = argparse.ArgumentParser()
parser.add_argument("data", help="A file of the E2E data set, with the columns mr and ref.")
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--alpha", type=float, default=16)
parser.add_argument("--dropout", type=float, default=0.05)
parser.add_argument("--warmup", type=float, default=0.05, help="As a share of the updates.")
options = parser.parse_args()

with open(options.data, newline="", encoding="utf-8") as file:
    texts = list({row["mr"]: row["ref"] for row in csv.DictReader(file)}.values())
random.Random(0).shuffle(texts)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("EleutherAI/pythia-14m", pad_token="<|padding|>")
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-14m", dtype=torch.float32),
    LoraConfig(r=8, lora_alpha=options.alpha, lora_dropout=options.dropout, target_modules="all-linear"),
)
validation, training, updates = texts[:32], texts[32:], 60
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], options.lr)
schedule = get_cosine_schedule_with_warmup(optimizer, round(options.warmup * updates), updates)


def loss(rows):
    batch = tokenizer(rows, padding=True, return_tensors="pt")
    return model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss


for update in range(1, updates + 1):
    model.train()
    optimizer.zero_grad()
    loss(training[4 * update : 4 * update + 4]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    if update % (updates // 10) == 0:
        model.eval()
        with torch.no_grad():
            print(f"update {update} val_loss: {loss(validation):.5f}")
