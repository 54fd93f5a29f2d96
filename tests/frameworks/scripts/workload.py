"""What the scripts share: flags, a model, its data, a clock and the report of each rank."""

import argparse
import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

RANK = int(os.environ["RANK"])
WORLD_SIZE = int(os.environ["WORLD_SIZE"])
BATCH_SIZE = 8
LEARNING_RATE = 0.1


def flag_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--width", type=int, default=64)
    return parser


def perceptron(width):
    """The same on every rank."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(4)))


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch), batch)


def samples(flags):
    """One epoch for all ranks."""
    count = flags.steps * WORLD_SIZE * BATCH_SIZE
    return torch.randn(count, flags.width, generator=torch.Generator().manual_seed(1))


def own_batches(flags):
    return samples(flags)[RANK::WORLD_SIZE].contiguous().split(BATCH_SIZE)


def flattened(parameters):
    return torch.cat([parameter.detach().flatten() for parameter in parameters])


class Clock:
    def __init__(self):
        self._ticks = []

    def tick(self):
        self._ticks.append(time.perf_counter())

    def intervals(self):
        return [end - start for start, end in itertools.pairwise(self._ticks)]


def thread_names(pid):
    names = set()
    for path in Path(f"/proc/{pid}/task").glob("*/comm"):
        # A thread may end meanwhile.
        with suppress(OSError):
            names.add(path.read_text().strip())
    return sorted(names)


def report(results, clock, pid=None):
    """Call it while the groups are open. `pid` is the process that communicates, if not this."""
    pid = pid or os.getpid()
    facts = {"pid": pid, "threads": thread_names(pid), "seconds": clock.intervals()}
    torch.save({"results": results, **facts}, f"rank{RANK}.pt")
