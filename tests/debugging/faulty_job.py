"""Four ranks under torchrun, of which rank 2 has a fault: `faulty_job.py FAULT FOLDER TIMEOUT`.

A fault lasts until FOLDER has the file `go`.
"""

import ctypes
import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import ucc_rs

CULPRIT = 2
FOLDER = Path(sys.argv[2])


def until_go():
    while not (FOLDER / "go").exists():
        time.sleep(0.02)


def save_checkpoint():
    until_go()


def skipped_call(rank):
    (dist.recv if rank % 2 else dist.send)(torch.ones(4), rank ^ 1)
    for step in range(5):
        if (rank, step) != (CULPRIT, 4):
            dist.all_reduce(torch.ones(4))
    if rank == CULPRIT:
        save_checkpoint()
        dist.all_reduce(torch.ones(4))


def crossed_groups(rank):
    groups = [dist.new_group([1, 2], group_desc=name) for name in ("tp", "dp")]
    if rank in (1, 2):
        for group in groups if rank == 1 else reversed(groups):
            dist.all_reduce(torch.ones(4), group=group)
    dist.barrier()


class Samples(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        if index == 3 and os.environ["RANK"] == str(CULPRIT):
            until_go()
        return torch.ones(8)


def stuck_loader(rank):
    model = DistributedDataParallel(torch.nn.Linear(8, 1))
    for batch in DataLoader(Samples(), num_workers=1):
        model(batch).sum().backward()


def stopped_rank(rank):
    dist.barrier()
    if rank == CULPRIT:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(torch.ones(4))


def stopped_and_gil(rank):
    dist.barrier()
    if rank == 3:
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
        sys.setswitchinterval(1000)
        while libc.access(bytes(FOLDER / "go"), os.F_OK):
            libc.usleep(1000)
    elif rank == CULPRIT:
        os.kill(os.getpid(), signal.SIGSTOP)
    dist.all_reduce(torch.ones(4))


def slow_rank(rank):
    for _ in range(100):
        time.sleep(0.042 if rank == CULPRIT else 0.04)
        for size in (1, 1000, 1):
            dist.all_reduce(torch.ones(size))
    (FOLDER / f"waiting-{rank}").write_text(json.dumps(ucc_rs.describe()["waiting"]))
    dist.barrier()
    (FOLDER / f"done-{rank}").touch()
    until_go()


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    (FOLDER / f"pid-{rank}").write_text(str(os.getpid()))
    # On a busy machine, no rank may be late for any other reason than its fault.
    torch.optim.SGD([torch.ones(1)])
    (FOLDER / f"ready-{rank}").touch()
    while len(list(FOLDER.glob("ready-*"))) < 4:
        time.sleep(0.02)
    dist.init_process_group("ucc_rs", timeout=timedelta(seconds=float(sys.argv[3])))
    globals()[sys.argv[1]](rank)
    dist.destroy_process_group()
