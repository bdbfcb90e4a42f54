"""Trains with DDP under torchrun: `two_machines_program.py STEPS FOLDER`."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

TIMEOUT = timedelta(seconds=5)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))


def train(model, steps, device, rank=0, ranks=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    source = torch.Generator().manual_seed(1)
    for _ in range(steps):
        batch = torch.randn(8, 20, generator=source).chunk(ranks)[rank].to(device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch[:, :16]), batch[:, 16:]).backward()
        optimizer.step()


if __name__ == "__main__":
    steps, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("hccl")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(network().npu(), [0])
    # Only now, because the ranks may start far apart.
    dist.group.WORLD.set_timeout(TIMEOUT)
    (folder / f"{rank}.pid").write_text(str(os.getpid()))
    train(model, steps, "npu", rank, dist.get_world_size())
    torch.save(model.module.state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()
