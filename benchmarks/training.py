"""A DDP step and a DLRM-style step on Gloo, on ucc_rs, and on ucc_rs with shared buckets.

Each figure is the median of the slowest rank's time for a whole step, with its optimizer. The run
fails unless all three give the same loss at every step.
"""

import os
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import comparison
import models
from ucc_rs._cli.bench.measure import slowest_rank
from ucc_rs._cli.errors import CommandError
from ucc_rs._cli.launch import Groups
from ucc_rs._cli.start_barrier import StartBarrier

# Each one's backend, and whether DDP takes its buckets from it.
_VARIANTS = {
    "Gloo": ("gloo", False),
    "ucc_rs": ("ucc_rs", False),
    "ucc_rs, shared buckets": ("ucc_rs", True),
}
# The function that builds each, and its steps per round.
_WORKLOADS = {"DDP, 25M parameters": (models.dense, 4), "DLRM": (models.dlrm, 30)}
# DDP makes its buckets again in the second step.
_WARMUP_STEPS = 3
# From three ranks up, the backends add in different orders.
_TOLERANCE = 1e-3
_TARGET = 1.5


def main() -> None:
    flags = comparison.read_flags(__doc__, rounds=10)
    comparison.start(flags.np, ["gloo", "ucc_rs"], partial(_compare, flags.rounds))


def _compare(rounds: int, barrier: StartBarrier, groups: Groups) -> None:
    rows = []
    for name, (make, steps) in _WORKLOADS.items():
        (gloo, *others), error = _time_variants(name, make, steps, rounds, barrier, groups)
        cells = [f"{seconds * 1e3:.2f} ({gloo / seconds:.2f}x)" for seconds in others]
        rows.append([name, f"{gloo * 1e3:.2f}", *cells, f"{error:.0e}"])
    comparison.report_table(
        f"A training step on {dist.get_world_size()} pinned ranks, in ms, and how many times "
        f"faster than Gloo (target: {_TARGET}). PyTorch {torch.__version__}.",
        ["Model", *_VARIANTS, "Largest difference in loss"],
        rows,
    )


def _time_variants(
    name: str,
    make: Callable[[dist.ProcessGroup], models.Training],
    steps: int,
    rounds: int,
    barrier: StartBarrier,
    groups: Groups,
) -> tuple[list[float], float]:
    """Each variant's seconds per step, and how far any loss was from Gloo's."""
    trainings, losses = [], []
    for variant, (backend, shares) in _VARIANTS.items():
        os.environ["DDP_DISABLE_COMM_MEM"] = "0" if shares else "1"
        training = make(dict(groups)[backend])
        losses.append([training.step(number) for number in range(_WARMUP_STEPS)])
        trainings.append(training)
        if _has_shared_buckets(training) != shares:
            raise CommandError(f"{name} on {variant}: DDP_DISABLE_COMM_MEM had no effect")

    rank = dist.get_rank()
    seconds: list[list[float]] = [[] for _ in trainings]
    for index in comparison.interleave(len(trainings), rounds):
        for _ in range(steps):
            elapsed, loss = barrier.time(rank, partial(trainings[index].step, len(losses[index])))
            seconds[index].append(elapsed)
            losses[index].append(loss)

    table = torch.tensor(losses)
    [error] = slowest_rank([(table - table[0]).abs().max().nan_to_num(torch.inf).item()])
    if error > _TOLERANCE:
        raise CommandError(f"{name}: the losses differ by up to {error:.1e}")
    return [statistics.median(slowest_rank(times)) for times in seconds], error


def _has_shared_buckets(training: models.Training) -> bool:
    gradient = next(training.replicated.parameters()).grad
    assert gradient is not None, "it has made a step"
    for line in Path("/proc/self/maps").read_text(encoding="utf-8").splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(address, 16) for address in span.split("-"))
        if start <= gradient.data_ptr() < end:
            return permissions.endswith("s")
    return False


if __name__ == "__main__":
    main()
