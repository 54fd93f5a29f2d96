"""Time collectives through torch.distributed, on several backends in one run.

Inputs are rewritten before each call, all ranks start it together, and the backends take turns
over several rounds. A figure is the median, over the calls, of the slowest rank's time. The last
result of each round is checked, and a wrong one fails the run. Flags that PARAM's comms benchmark
also has mean the same here.

On one host it starts its own ranks. Across hosts, run `torchrun ... -m -- ucc_rs bench`: without
the `--`, torchrun takes --e and --n for its own flags.
"""

import argparse
from functools import partial

from ..launcher import read_launcher
from ..lineup import MemoryLineup
from .flags import add_arguments, read_flags

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> None:
    launcher = read_launcher()
    sweep = read_flags(arguments, launcher)

    from ..launch import run_as_rank, run_ranks
    from .runner import run_sweep

    if launcher is None:
        lineup = MemoryLineup(sweep.ranks)
        run_ranks(sweep.ranks, arguments.backend, partial(run_sweep, sweep, lineup))
    else:
        from ..clock_lineup import ClockLineup

        run_as_rank(
            arguments.backend, lambda groups: run_sweep(sweep, ClockLineup(launcher), groups)
        )
