"""Muon under DDP or FSDP2, with a distributed checkpoint. A second run resumes from the first.

Run: torchrun --standalone --nproc-per-node 2 on_ranks.py fsdp runs/sharded
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from ravine import optim


def spread(model, how):
    if how == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))


def save(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"weights": weights, "state": state}, checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"weights": weights, "state": state}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


def main(how, folder):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)]
    model = spread(nn.Sequential(*layers), how)
    optimizer = optim.Muon(model, lr=0.02)  # after sharding, which replaces the parameters
    if Path(folder).exists():
        load(model, optimizer, folder)
    x = torch.randn(256, 4).chunk(dist.get_world_size())[dist.get_rank()]
    for _ in range(20):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x[:, :1].sin())
        loss.backward()
        optimizer.step()
    save(model, optimizer, folder)
    return loss.item()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print(f"rank {dist.get_rank()}: loss {main(*sys.argv[1:]):.4f}")
    dist.destroy_process_group()
