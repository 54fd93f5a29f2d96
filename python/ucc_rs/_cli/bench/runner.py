"""One rank's part in a job. Rank 0 prints each row as soon as it is measured."""

import os
import sys
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from tqdm import tqdm

from ..errors import CommandError
from ..launch import Groups
from ..start_barrier import StartBarrier
from .collectives import time_collective
from .files import describe_run, save
from .job import Job
from .measure import ROUNDS, Bench
from .overlap import time_overlap
from .pt2pt import time_messages
from .replay import time_replay
from .table import LAYOUTS, Row, format_heading, format_row, label, with_ratios

_MEASUREMENTS = {"collective": time_collective, "pt2pt": time_messages, "overlap": time_overlap}
# The longest name in a replay, whose rows share one table.
_REPLAY_LABEL = len("-reduce_scatter_base")


def run_job(job: Job, barrier: StartBarrier, groups: Groups) -> None:
    bench, layout = Bench(job.sweep, barrier, groups, job.local_rank), LAYOUTS[job.mode]
    backends = [backend for backend, _ in groups]
    report(
        f"Ranks: {job.sweep.ranks}, cores of rank 0: {len(os.sched_getaffinity(0))}, "
        f"PyTorch {torch.__version__}.\n{layout.legend}"
        + (f"\nRatio: the time over that of {backends[0]}." if backends[1:] else "")
    )
    results: list[Row] = []
    title, width = None, 0
    for measured in _measure(bench, job):
        rows = with_ratios(layout, measured)
        results += rows
        if title != (title := "" if job.schedule else label(layout, rows[0])):
            width = max(len(label(layout, row)) for row in rows)
            width += _REPLAY_LABEL - len(rows[0].collective) if job.schedule else 0
            report(f"\n{format_heading(layout, rows[0], width)}")
        report("\n".join(format_row(layout, row, width) for row in rows))

    run = describe_run(job, backends)
    if bench.rank == 0:
        save(job, run, results)


def report(text: str) -> None:
    """Print on rank 0 only, above the progress bar."""
    if dist.get_rank() != 0:
        return
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Or Python would try again at exit, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise CommandError(f"cannot write to standard output: {error.strerror}") from error


def _measure(bench: Bench, job: Job) -> Iterator[Sequence[Row]]:
    # The bar's own thread would wake up during timed calls.
    tqdm.monitor_interval = 0
    is_shown = bench.rank == 0 and sys.stderr.isatty()
    if job.schedule:
        with tqdm(total=ROUNDS, unit="round", leave=False, disable=not is_shown) as bar:
            yield from time_replay(bench, job.schedule, bar.update)
    else:
        for case in tqdm(job.sweep.cases, unit="size", leave=False, disable=not is_shown):
            yield _MEASUREMENTS[job.mode](bench, case)
