"""What the Python benchmarks share: their flags, pinned ranks, turns and tables."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ucc_rs._cli.bench.runner import report
from ucc_rs._cli.counts import at_least
from ucc_rs._cli.errors import CommandError
from ucc_rs._cli.launch import Groups, run_ranks
from ucc_rs._cli.lineup import Lineup, MemoryLineup


def read_flags(description: str | None, rounds: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--np", type=at_least(1), default=2, metavar="N", help="pinned ranks (default: 2)")
    add(
        "--rounds",
        type=at_least(1),
        default=rounds,
        metavar="N",
        help="turns that each contestant gets (default: %(default)s)",
    )
    return parser.parse_args()


def start(ranks: int, backends: Sequence[str], main: Callable[[Lineup, Groups], None]) -> None:
    try:
        run_ranks(ranks, backends, partial(main, MemoryLineup(ranks)), pin=True)
    except CommandError as error:
        sys.exit(f"error: {error}")


def turns(contestants: int, rounds: int) -> Iterator[int]:
    """Whose turn it is. The order rotates, so that nobody always follows the same rival."""
    for round_ in range(rounds):
        order = range(contestants) if round_ % 2 else range(contestants - 1, -1, -1)
        for index in order:
            yield (index + round_ // 2) % contestants


def report_table(caption: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, with all columns but the first aligned to the right."""
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    report("\n".join([caption, "", heading, "|---|" + "--:|" * (len(headings) - 1), *lines, ""]))
