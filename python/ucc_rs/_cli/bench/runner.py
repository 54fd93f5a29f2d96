"""One rank's part in a job. Rank 0 prints each row as soon as it is measured."""

import os
import sys
from collections.abc import Iterable, Sequence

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
from .table import LAYOUTS, Row, format_calls, format_heading, format_row, label, with_ratios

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
    # The bar's own thread would wake up during timed calls.
    tqdm.monitor_interval = 0
    is_hidden = bench.rank != 0 or not sys.stderr.isatty()
    if job.schedule:
        for note in job.schedule.notes:
            report(note)
        with tqdm(total=ROUNDS, unit="round", leave=False, disable=is_hidden) as bar:
            kinds, each_call = time_replay(bench, job.schedule, bar.update)
        results = _report_rows(job, kinds)
        calls = [row for rows in each_call for row in with_ratios(layout, rows)]
        if each_call:
            gain = f" Gain: how many times faster {backends[0]} is." if backends[1:] else ""
            report(f"\nThe time of one call, with its wait.{gain}\n{format_calls(each_call)}")
    else:
        cases = tqdm(job.sweep.cases, unit="size", leave=False, disable=is_hidden)
        results, calls = _report_rows(job, (_MEASUREMENTS[job.mode](bench, c) for c in cases)), []

    run = describe_run(job, backends)
    if bench.rank == 0:
        save(job, run, results, calls)


def _report_rows(job: Job, measurements: Iterable[Sequence[Row]]) -> list[Row]:
    results: list[Row] = []
    layout, title, width = LAYOUTS[job.mode], None, 0
    for measured in measurements:
        rows = with_ratios(layout, measured)
        results += rows
        if title != (title := "" if job.schedule else label(layout, rows[0])):
            width = max(len(label(layout, row)) for row in rows)
            width += _REPLAY_LABEL - len(rows[0].collective) if job.schedule else 0
            report(f"\n{format_heading(layout, rows[0], width)}")
        report("\n".join(format_row(layout, row, width) for row in rows))
    return results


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
