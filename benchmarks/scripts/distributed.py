"""An ordinary script for torchrun: a regression with DistributedDataParallel, for 10 epochs."""

import argparse

import torch
from torch import distributed, nn

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--out", default=".")
options = parser.parse_args()

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()
torch.manual_seed(0)
validation, training = torch.randn(1024, 8).chunk(2)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)


def loss(inputs):
    return nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))


for epoch in range(1, 11):
    for batch in training[rank::ranks].split(16):
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
    with torch.no_grad():
        value = loss(validation)
    if rank == 0:
        print(f"epoch {epoch} val_loss: {value:.5f}")
if rank == 0:
    torch.save(model.module.state_dict(), f"{options.out}/model.pt")
distributed.destroy_process_group()
