"""How much of an async collective hides behind a matrix product that lasts about as long."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .kernels import make_kernel
from .measure import Bench, Task, checked_task, describe_task
from .prepared_case import PreparedCase, Waitable
from .sweep import Case
from .table import Quartiles, Row
from .trace import Gemm

_PROBE_ROWS = 128
_MIN_ROWS = 8
# Beyond this a product is repeated, so that its matrices stay small.
_MAX_ROWS = 1024
# A product's time is only roughly cubic in its rows, so the first guess is corrected.
_CALIBRATION_ROUNDS = 2


def time_overlap(bench: Bench, case: Case) -> list[Row]:
    prepared = PreparedCase(case, bench.members, bench.tensors.zeros)
    posts = [prepared.post_on(group) for _, group in bench.groups]
    alone = [
        checked_task(describe_task(case, name), partial(_overlap, post, lambda: None), [prepared])
        for (name, _), post in zip(bench.groups, posts, strict=True)
    ]
    gemms = [_calibrate_gemm(bench, times.slowest) for times in bench.measure(alone, case.size)]

    tasks = []
    for task, post, gemm in zip(alone, posts, gemms, strict=True):
        compute = make_kernel(gemm, bench.tensors.device)
        # Rewriting the input here too leaves the caches in the same state for all three.
        tasks += [task, Task(task.what, compute, task.prepare)]
        tasks.append(replace(task, run=partial(_overlap, post, compute)))
    times = [each.quartiles for each in bench.measure(tasks, case.size)]

    rows = []
    for index, ((backend, _), gemm) in enumerate(zip(bench.groups, gemms, strict=True)):
        comm, compute_alone, both = times[3 * index :][:3]
        comm_us, compute_us = comm.median, compute_alone.median
        saved = [(comm_us + compute_us - us) / min(comm_us, compute_us) for us in reversed(both)]
        hidden = Quartiles(*(100 * min(max(share, 0.0), 1.0) for share in saved))
        figures = {
            "bytes": case.size,
            "matrix_rows": gemm.rows,
            "products": gemm.count,
            "comm_us": comm_us,
            "compute_us": compute_us,
            "both_us": both.median,
            "hidden_percent": hidden.median,
        }
        plotted = {"collective alone (µs)": comm, "hidden (%)": hidden}
        rows.append(Row(backend, case.collective, case.dtype, figures, plotted))
    return rows


def _overlap(post: Callable[[], Waitable], compute: Callable[[], object]) -> None:
    work = post()
    compute()
    work.wait()


def _calibrate_gemm(bench: Bench, microseconds: float) -> Gemm:
    """A matrix product that takes about this long. Every rank gets the same one."""
    rows, count = _PROBE_ROWS, 1
    for _ in range(_CALIBRATION_ROUNDS):
        kernel = make_kernel(Gemm("float32", rows, rows, rows, 1), bench.tensors.device)
        [times] = bench.measure([Task("a matrix product", kernel)], size=4 * rows**2)
        volume = rows**3 * microseconds / times.slowest
        rows = min(max(round(volume ** (1 / 3)), _MIN_ROWS), _MAX_ROWS)
        count = max(round(volume / _MAX_ROWS**3), 1)
    return Gemm("float32", rows, rows, rows, count)
