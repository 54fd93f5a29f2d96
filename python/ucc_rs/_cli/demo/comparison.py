"""One rank's part in the demo."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from ..._registration import NAME
from ..bench.measure import slowest_rank
from ..bench.runner import report
from ..errors import CommandError
from ..launch import Groups
from ..start_barrier import StartBarrier
from .latency import compare_all_reduce
from .model import make_batch, make_model
from .training import (
    Step,
    data_parallel,
    data_parallel_shared,
    fully_sharded_shared,
    pipeline,
    single_process,
)

RANKS = 2
BACKENDS = (NAME, "gloo")

_LAYOUTS = {
    "DDP": data_parallel,
    "DDP, shared": data_parallel_shared,
    "FSDP2, shared": fully_sharded_shared,
    "pipeline": pipeline,
}
_SHARED_NOTE = """\
"shared" keeps the buffers in shared tensors, which ucc_rs reduces with no staging copy:
  DDP    export DDP_DISABLE_COMM_MEM=0
  FSDP2  module.set_allocate_memory_from_process_group_for_comm(True)
"""
_STEPS = 20
# Splitting a batch changes the order of float32 sums, and with it the last digits of the loss.
_TOLERANCE = 1e-4
_ALL_REDUCE_SIZES = (8, 4 << 10, 64 << 10, 1 << 20, 16 << 20)


def compare(barrier: StartBarrier, groups: Groups) -> None:
    parameters = sum(parameter.numel() for parameter in make_model().parameters())
    report(f"Training a transformer of {parameters / 1e6:.1f}M parameters for {_STEPS} steps.")
    reference = single_process()
    expected = torch.tensor([reference(make_batch(index)) for index in range(_STEPS)])
    report(f"In a single process, the loss falls from {expected[0]:.4f} to {expected[-1]:.4f}.\n")

    report(f"{'':15}{'backend':8}{'last loss':>11}{'largest error':>15}{'step (ms)':>11}")
    for layout, make_step in _LAYOUTS.items():
        results = _train([make_step(group) for _, group in groups], barrier)
        for (backend, _), (losses, seconds) in zip(groups, results, strict=True):
            error = float((losses - expected).abs().max())
            report(f"{layout:15}{backend:8}{losses[-1]:11.4f}{error:15.1e}{seconds * 1e3:11.1f}")
            # Written so that NaN fails too.
            if not error <= _TOLERANCE:
                raise CommandError(f"{layout} on {backend} strays from the single process's losses")
    report(f"On {RANKS} ranks, every loss is within {_TOLERANCE:.0e} of the single process's.\n")
    report(_SHARED_NOTE)

    compare_all_reduce(_ALL_REDUCE_SIZES, barrier, groups)


def _train(steps: Sequence[Step], barrier: StartBarrier) -> list[tuple[torch.Tensor, float]]:
    """Each run's losses and median step time. Interleaving gives all runs the same noise."""
    rank = dist.get_rank()
    losses = torch.zeros(len(steps), _STEPS)
    seconds: list[list[float]] = [[] for _ in steps]
    for index in range(_STEPS):
        batch = make_batch(index)
        for run, step in enumerate(steps):
            elapsed, losses[run, index] = barrier.time(rank, partial(step, batch))
            seconds[run].append(elapsed)
    dist.all_reduce(losses)
    medians = [statistics.median(slowest_rank(times)) for times in seconds]
    return list(zip(losses, medians, strict=True))
