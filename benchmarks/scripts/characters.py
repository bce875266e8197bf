"""An ordinary training script: a character-level GRU in PyTorch on a book, evaluated 10 times."""

import argparse
from pathlib import Path

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path, help="A text file.")
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--weight-decay", type=float, default=0.01)
parser.add_argument("--dropout", type=float, default=0.1)
parser.add_argument("--warmup", type=float, default=0.05, help="As a share of the updates.")
parser.add_argument("--clip", type=float, default=1.0)
options = parser.parse_args()

torch.manual_seed(0)
text = torch.tensor(list(options.data.read_bytes()[5000:105000]))
validation, training = text[:8192].view(-1, 64), text[8192:].unfold(0, 33, 1)
embedding, gru, head = nn.Embedding(256, 32), nn.GRU(32, 128, batch_first=True), nn.Linear(128, 256)
dropout = nn.Dropout(options.dropout)
model = nn.ModuleList([embedding, gru, head, dropout])
optimizer = torch.optim.AdamW(model.parameters(), options.lr, weight_decay=options.weight_decay)
updates = 500
schedule = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda done: min((done + 1) / (options.warmup * updates + 1), 1) * (1 - done / updates)
)


def loss(windows):
    states, _ = gru(dropout(embedding(windows[:, :-1])))
    return nn.functional.cross_entropy(head(dropout(states)).flatten(0, 1), windows[:, 1:].flatten())


for update in range(1, updates + 1):
    model.train()
    optimizer.zero_grad()
    loss(training[torch.randint(len(training), (32,))]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), options.clip)
    optimizer.step()
    schedule.step()
    if update % (updates // 10) == 0:
        model.eval()
        with torch.no_grad():
            print(f"update {update} val_loss: {loss(validation):.5f}")
