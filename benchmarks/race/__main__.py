"""Times ucc_rs, MPI and libucc in interleaved rounds, and prints the tables."""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from .cases import COMPARED, COPY, HALF_PRECISION, SIZES, Case
from .libraries import OURS, Library, RunError, find_baselines
from .report import Report, Times

ROOT = Path(__file__).resolve().parents[2]


def one_cpu_per_core() -> list[int]:
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


def time_cases(
    libraries: list[Library], driver: Path, cases: Sequence[Case], cpus: Sequence[int], rounds: int
) -> Times:
    """Each library's time in each round.

    Within a round they run each case one after another, so that all find the machine in the
    same state. A different one goes first in each round.
    """
    times: dict[Case, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        started = [stack.enter_context(library.start(driver, cpus)) for library in libraries]
        for number in range(rounds):
            print(f"Round {number + 1} of {rounds}", file=sys.stderr)
            first = number % len(started)
            for case in sorted(cases, key=lambda case: (case.operation, case.bytes)):
                for ranks in started[first:] + started[:first]:
                    if ranks.library.supports(case):
                        times[case][ranks.library.name].append(ranks.time(case))
    return times


def main() -> None:
    rows = (*COMPARED, *HALF_PRECISION, COPY)
    operations = list(dict.fromkeys(row.operation for row in rows))
    parser = argparse.ArgumentParser(prog="race", description=__doc__)
    parser.add_argument("--np", type=int, default=2, help="ranks, each on a core of its own")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--operations", nargs="+", choices=operations, default=operations)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES, help="in bytes")
    parser.add_argument("--driver", type=Path, default=ROOT / "target/release/race")
    parser.add_argument("--rivals", type=Path, default=ROOT / ".deps", help="the other libraries")
    parser.add_argument("--plot", type=Path, help="a picture to save the speed-ups in")
    args = parser.parse_args()
    cpus = one_cpu_per_core()
    if not 2 <= args.np <= len(cpus):
        parser.error(f"--np is {args.np}, but it takes from 2 ranks to one per core ({len(cpus)})")
    if min(args.rounds, *args.sizes) < 1:
        parser.error("--rounds and --sizes take positive numbers")
    wanted = (
        row.case(size) for row in rows if row.operation in args.operations for size in args.sizes
    )
    cases = list(dict.fromkeys(filter(None, wanted)))

    with tempfile.TemporaryDirectory() as folder:
        others = find_baselines(args.rivals.resolve(), Path(folder))
        libraries = [Library(OURS, ""), *others]
        try:
            report = Report(time_cases(libraries, args.driver, cases, cpus[: args.np], args.rounds))
        except RunError as error:
            sys.exit(f"race: {error}")
    names = ", ".join(f"{baseline.name} {baseline.version}" for baseline in others) or "nobody"
    title = f"{args.np} ranks against {names}"
    tables = (
        report.speed_ups(with_targets=args.np == 2),
        report.times(),
        report.multiples("Times float32", HALF_PRECISION, COMPARED[0]),
        report.multiples("Times a copy", COMPARED, COPY),
    )
    print(title, *tables, sep="\n\n")
    if args.plot:
        report.plot(args.plot, title)


if __name__ == "__main__":
    main()
