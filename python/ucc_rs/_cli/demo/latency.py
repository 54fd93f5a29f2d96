"""The demo's short form of `ucc-rs bench`."""

from collections.abc import Sequence

import torch.distributed as dist

from ..bench.collectives import time_collective
from ..bench.measure import Bench
from ..bench.runner import report
from ..bench.sizes import format_size
from ..bench.sweep import Sweep, list_cases
from ..launch import Groups
from ..start_barrier import StartBarrier


def compare_all_reduce(sizes: Sequence[int], barrier: StartBarrier, groups: Groups) -> None:
    ranks = dist.get_world_size()
    sweep = Sweep(ranks, list_cases(["all_reduce"], ["float32"], sizes, ranks))
    bench = Bench(sweep, barrier, groups)
    first, *others = backends = [backend for backend, _ in groups]
    report("all_reduce of float32: the median time of the slowest rank.")
    _report_row(
        "size",
        *(f"{backend} (us)" for backend in backends),
        *(f"{other} / {first}" for other in others),
    )
    for case in sweep.cases:
        times = [row.figures["slowest_p50_us"] for row in time_collective(bench, case)]
        _report_row(
            format_size(case.size),
            *(f"{time:.1f}" for time in times),
            *(f"{time / times[0]:.2f}x" for time in times[1:]),
        )


def _report_row(*cells: str) -> None:
    report("  ".join(cell.rjust(13) for cell in cells))
