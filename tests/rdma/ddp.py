"""Trains with DDP on two hosts of the RDMA machine, and compares with training in one process."""

import copy
import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ucc_rs

HOSTS = 2
STEPS = 3
MTU = 4096


def packets_sent(host):
    return int(Path(f"/sys/class/infiniband/rxe{host}/ports/1/hw_counters/sent_pkts").read_text())


def train(model, batches):
    for inputs in batches:
        model.zero_grad()
        model(inputs).square().mean().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad


def run_rank(rank, model, batches):
    # Ranks of different users share no memory.
    os.setuid(1000 + rank)
    os.environ["UCX_NET_DEVICES"] = f"rxe{rank}:1"
    store = dist.FileStore("/run/store", HOSTS)
    dist.init_process_group("ucc_rs", store=store, rank=rank, world_size=HOSTS)
    expected, wrapped = copy.deepcopy(model), DistributedDataParallel(model)
    train(expected, batches)
    before = packets_sent(rank)
    train(wrapped, [batch.chunk(HOSTS)[rank] for batch in batches])
    dist.barrier()
    time.sleep(0.1)
    packets = packets_sent(rank) - before
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    gradients = STEPS * sum(parameter.nbytes for parameter in model.parameters())
    assert packets * MTU >= gradients, f"{packets} packets cannot hold {gradients} bytes"
    transports = ucc_rs.describe()["peers"][0]["transports"]
    print(f"rank {rank}: {gradients} bytes of gradients in {packets} packets over {transports}")
    dist.destroy_process_group()


def main():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 8)]
    model, batches = torch.nn.Sequential(*layers), torch.randn(STEPS, 2 * HOSTS, 512)
    # The ranks' users may not be able to read the shim, or what PyTorch imports on first use.
    dist.init_process_group("ucc_rs", store=dist.HashStore(), rank=0, world_size=1)
    train(DistributedDataParallel(copy.deepcopy(model)), batches[:1])
    dist.destroy_process_group()
    Path("/run/store").touch()
    Path("/run/store").chmod(0o666)
    # Importing PyTorch takes minutes here, so the ranks share one import.
    for rank in range(HOSTS):
        if os.fork() == 0:
            try:
                run_rank(rank, model, batches)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            sys.stdout.flush()
            os._exit(0)
    sys.exit(any([os.wait()[1] for _ in range(HOSTS)]))  # noqa: C419 (it must wait for all)


if __name__ == "__main__":
    main()
