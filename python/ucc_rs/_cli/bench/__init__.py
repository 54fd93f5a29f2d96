"""Time collectives through torch.distributed, on several backends in one run.

Inputs are rewritten before each call, all ranks start it together, and the backends take turns
over several rounds. A figure is the median, over the calls, of the slowest rank's time. The last
result of each round is checked, and a wrong one fails the run. Flags that PARAM's comms benchmark
also has mean the same here.
"""

import argparse
from functools import partial

from ..lineup import Lineup
from .flags import add_arguments, read_flags

__all__ = ["add_arguments", "run"]


def run(arguments: argparse.Namespace) -> None:
    sweep = read_flags(arguments)

    from ..launch import run_ranks
    from .runner import run_sweep

    run_ranks(sweep.ranks, arguments.backend, partial(run_sweep, sweep, Lineup(sweep.ranks)))
