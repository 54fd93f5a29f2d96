"""How much of an async collective hides behind a matrix product that lasts about as long."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from .kernels import make_kernel
from .measure import Bench, Task, describe_task
from .sweep import Case
from .table import Row
from .trace import Product
from .trial import Pending, Trial

_PROBE_ROWS = 128
_FEWEST_ROWS = 8
# Beyond this a product is repeated, so that its matrices stay small.
_MOST_ROWS = 1024
# A product's time is only roughly cubic in its rows, so the first guess is corrected.
_GUESSES = 2


def time_overlap(bench: Bench, case: Case) -> list[Row]:
    trial = Trial(case, bench.members, bench.tensors.zeros)
    posts = [trial.post_on(group) for _, group in bench.groups]
    alone = [
        Task(
            describe_task(case, backend),
            partial(_around, post, lambda: None),
            trial.rewrite_input,
            trial.result_is_right,
        )
        for (backend, _), post in zip(bench.groups, posts, strict=True)
    ]
    products = [_lasting(bench, times.slowest) for times in bench.measure(alone, case.size)]

    tasks = []
    for task, post, product in zip(alone, posts, products, strict=True):
        compute = make_kernel(product, bench.tensors.device)
        # Rewriting the input here too leaves the caches in the same state for all three.
        tasks += [task, Task(task.what, compute, task.prepare)]
        tasks.append(replace(task, run=partial(_around, post, compute)))
    times = [each.slowest for each in bench.measure(tasks, case.size)]

    rows = []
    for index, ((backend, _), product) in enumerate(zip(bench.groups, products, strict=True)):
        comm_us, compute_us, both_us = times[3 * index :][:3]
        hidden = (comm_us + compute_us - both_us) / min(comm_us, compute_us)
        figures = {
            "bytes": case.size,
            "matrix_rows": product.rows,
            "products": product.count,
            "comm_us": comm_us,
            "compute_us": compute_us,
            "both_us": both_us,
            "hidden_percent": 100 * min(max(hidden, 0.0), 1.0),
        }
        rows.append(Row(backend, case.collective, case.dtype, figures))
    return rows


def _around(post: Callable[[], Pending], compute: Callable[[], object]) -> None:
    pending = post()
    compute()
    pending.wait()


def _lasting(bench: Bench, microseconds: float) -> Product:
    """The same on every rank."""
    rows, count = _PROBE_ROWS, 1
    for _ in range(_GUESSES):
        kernel = make_kernel(Product("float32", rows, rows, rows, 1), bench.tensors.device)
        [times] = bench.measure([Task("a matrix product", kernel)], size=4 * rows**2)
        volume = rows**3 * microseconds / times.slowest
        rows = min(max(round(volume ** (1 / 3)), _FEWEST_ROWS), _MOST_ROWS)
        count = max(round(volume / _MOST_ROWS**3), 1)
    return Product("float32", rows, rows, rows, count)
