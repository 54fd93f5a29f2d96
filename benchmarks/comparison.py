"""Compares variants on pinned ranks: the flags, the launch, the order of runs and the tables."""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from race.report import format_time
from ucc_rs._cli.bench.measure import percentile
from ucc_rs._cli.bench.runner import report
from ucc_rs._cli.counts import at_least
from ucc_rs._cli.errors import CommandError
from ucc_rs._cli.launch import Groups, run_ranks
from ucc_rs._cli.start_barrier import SharedMemoryBarrier, StartBarrier


def read_flags(description: str | None, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--np", type=at_least(1), default=2, metavar="N", help="pinned ranks (default: 2)")
    add(
        "--rounds",
        type=at_least(1),
        default=rounds,
        metavar="N",
        help="runs of each variant (default: %(default)s)",
    )
    return parser.parse_args()


def start(
    ranks: int, backends: Sequence[str], main: Callable[[StartBarrier, Groups], None]
) -> None:
    try:
        run_ranks(ranks, backends, partial(main, SharedMemoryBarrier(ranks)), pin=True)
    except CommandError as error:
        sys.exit(f"error: {error}")


def interleave(variants: int, rounds: int) -> Iterator[int]:
    """The index of each variant to run. The order rotates, so that none always follows another."""
    for round_ in range(rounds):
        order = range(variants) if round_ % 2 else range(variants - 1, -1, -1)
        for index in order:
            yield (index + round_ // 2) % variants


def time_call(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_and_tail(seconds: Sequence[float]) -> list[str]:
    """The median and the 99th percentile, in µs."""
    return [format_time(percentile(seconds, percent) * 1e6) for percent in (50, 99)]


def report_table(caption: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, with all columns but the first aligned to the right."""
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    report("\n".join([caption, "", heading, "|---|" + "--:|" * (len(headings) - 1), *lines, ""]))
