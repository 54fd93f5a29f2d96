"""Train a small transformer on two ranks, with DDP, FSDP2 and a pipeline, on ucc_rs and on Gloo.

Each run's losses are checked against a single process. The step times and a short all_reduce
table are printed side by side.
"""

import argparse
from functools import partial

from ..start_barrier import SharedMemoryBarrier


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This subcommand has no flags."""


def run(arguments: argparse.Namespace) -> None:
    print("Loading PyTorch...", flush=True)
    from ..launch import run_ranks
    from .comparison import BACKENDS, RANKS, compare

    run_ranks(RANKS, BACKENDS, partial(compare, SharedMemoryBarrier(RANKS)))
