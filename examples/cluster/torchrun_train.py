"""Data-parallel training with an arena for each rank, which holds its parameters and batches.

    torchrun --standalone --nproc-per-node 2 examples/cluster/torchrun_train.py

No rank is told an address: each finds the broker of its own GPU, or the host's.
"""

import json

import torch
import torch.distributed as dist
from torch import nn

import arena_client as ac

STEPS = 40


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))


def make_batch(step: int, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(128, 16, generator=torch.Generator().manual_seed(1000 * step + rank))
    return x, x[:, :4].sum(dim=1, keepdim=True)


def main() -> None:
    with ac.connect() as arena:
        if arena.device != "host":
            torch.cuda.set_device(arena.device)
        dist.init_process_group("gloo" if arena.device == "host" else "nccl")
        rank = dist.get_rank()

        model = make_model()
        weights = model.state_dict().items()
        placed = {key: arena.from_array(value, persistent=True).torch() for key, value in weights}
        model.load_state_dict(placed, assign=True)
        parallel = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05)

        losses = []
        for step in range(STEPS):
            with arena.step():
                x, y = (arena.from_array(each).torch() for each in make_batch(step, rank))
                loss = nn.functional.mse_loss(parallel(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())

        stats = arena.stats()
        report = {"rank": rank, "broker": arena.address, "steps": stats.step}
        report |= {"live_bytes": stats.live_bytes, "first": losses[0], "last": losses[-1]}
        print(json.dumps(report) + "\n", end="", flush=True)  # one write, so ranks do not mix
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
