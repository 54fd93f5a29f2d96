"""Time collectives through torch.distributed, on several backends in one run.

The flags, columns and bandwidth formulas are those of PARAM's comms benchmark. Inputs are rewritten
before each call, all ranks start it together, and the backends take turns over several rounds. The
last result of each round is checked, and a wrong one fails the run.

It starts its own ranks, or runs under srun, mpirun or `torchrun ... -m -- ucc_rs bench`: without
the `--`, torchrun takes --e and --n for its own flags.
"""

import argparse
from functools import partial

from ..launcher import read_launcher
from ..start_barrier import SharedMemoryBarrier
from .flags import add_arguments
from .job import plan_job

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> None:
    launcher = read_launcher()
    job = plan_job(arguments, launcher)

    from ..clock_barrier import ClockBarrier
    from ..launch import run_as_rank, run_ranks
    from .runner import run_job

    if launcher is None:
        ranks = job.sweep.ranks
        run_ranks(ranks, arguments.backend, partial(run_job, job, SharedMemoryBarrier(ranks)))
    else:
        run_as_rank(
            launcher, arguments.backend, lambda groups: run_job(job, ClockBarrier(launcher), groups)
        )
