"""One rank's part in a sweep. Rank 0 prints each row as soon as it is measured."""

import os
from collections.abc import Sequence
from itertools import groupby

import torch
import torch.distributed as dist

from ..launch import Groups
from ..lineup import Lineup
from .measure import measure
from .sizes import format_size
from .sweep import Sweep


def run_sweep(sweep: Sweep, lineup: Lineup, groups: Groups) -> None:
    first, *others = backends = [backend for backend, _ in groups]
    headings = [
        "size",
        *(f"{backend} (us)" for backend in backends),
        *(f"{other} / {first}" for other in others),
    ]
    report(
        f"Median time of the slowest rank. Ranks: {sweep.ranks}, "
        f"cores: {len(os.sched_getaffinity(0))}, PyTorch {torch.__version__}."
    )
    for title, cases in groupby(sweep.cases, key=lambda case: case.title):
        report(f"\n{title}\n{_row(headings, headings)}")
        for case in cases:
            seconds = measure(case, sweep, lineup, groups)
            cells = [
                format_size(case.size),
                *(f"{median * 1e6:.1f}" for median in seconds),
                *(f"{median / seconds[0]:.2f}x" for median in seconds[1:]),
            ]
            report(_row(cells, headings))


def report(text: str) -> None:
    """Print on rank 0 only."""
    if dist.get_rank() == 0:
        print(text, flush=True)


def _row(cells: Sequence[str], headings: Sequence[str]) -> str:
    columns = zip(cells, headings, strict=True)
    return "  ".join(cell.rjust(max(len(heading), 12)) for cell, heading in columns)
