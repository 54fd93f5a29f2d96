"""Data-parallel training on ucc_rs.

Run it with: torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ucc_rs  # Registers the backend. The newest PyTorch finds it without this import.


def main() -> None:
    dist.init_process_group(backend="ucc_rs")  # The one line that differs from a Gloo job.
    rank = dist.get_rank()

    # Every rank fits the same linear function, from samples of its own.
    truth = torch.linspace(-1, 1, 32).unsqueeze(1)
    torch.manual_seed(rank)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    for step in range(1, 101):
        inputs = torch.randn(64, 32)
        loss = nn.functional.mse_loss(model(inputs), inputs @ truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 20 == 0:
            mean_loss = loss.detach()
            dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step:3}: loss {mean_loss.item():.4f}")

    if rank == 0:
        for route, traffic in ucc_rs.describe()["routes"].items():
            print(f"route {route}: {traffic['calls']} calls, {traffic['bytes']} bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
