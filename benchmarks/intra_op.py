"""Times long blocking calls with one intra-op thread, and with one for each of a rank's cores."""

import os
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import comparison
import ucc_rs
from ucc_rs._cli.bench.measure import slowest_rank
from ucc_rs._cli.errors import CommandError
from ucc_rs._cli.launch import Groups, new_group
from ucc_rs._cli.start_barrier import StartBarrier

_SIZES_MIB = (1, 16, 128)
_CALLS_PER_ROUND = 4

# It takes the whole tensor, this rank's part of another, and the group.
Operation = Callable[[torch.Tensor, torch.Tensor, dist.ProcessGroup], object]
_OPERATIONS: dict[str, Operation] = {
    "all_reduce": lambda whole, _, group: dist.all_reduce(whole, group=group),
    "all_reduce, shared": lambda whole, _, group: dist.all_reduce(whole, group=group),
    "reduce_scatter": lambda whole, part, group: dist.reduce_scatter_tensor(
        part, whole, group=group
    ),
    "all_gather": lambda whole, part, group: dist.all_gather_into_tensor(whole, part, group),
    "broadcast": lambda whole, _, group: dist.broadcast(whole, 0, group),
}


def main() -> None:
    flags = comparison.read_flags(__doc__, rounds=6)
    if len(os.sched_getaffinity(0)) < 2 * flags.np:
        raise SystemExit(f"error: this benchmark takes at least {2 * flags.np} cores, 2 for a rank")
    comparison.start(flags.np, ["ucc_rs"], partial(_run, flags.rounds))


def _run(rounds: int, barrier: StartBarrier, _: Groups) -> None:
    rank, ranks, cores = dist.get_rank(), dist.get_world_size(), len(os.sched_getaffinity(0))
    variants = []
    for threads in (1, cores):
        torch.set_num_threads(threads)
        variants.append((threads, new_group("ucc_rs")))
    rows = []
    for name, operation in _OPERATIONS.items():
        for mib in _SIZES_MIB:
            part = torch.empty((mib << 18) // ranks)
            whole = (ucc_rs.empty if "shared" in name else torch.empty)(len(part) * ranks)
            seconds: list[list[float]] = [[] for _ in variants]
            results = set()
            for index in comparison.interleave(len(variants), rounds):
                threads, group = variants[index]
                torch.set_num_threads(threads)
                for _call in range(_CALLS_PER_ROUND):
                    whole.fill_(0.1 * (rank + 1))
                    part.fill_(0.3 * (rank + 1))
                    timed = partial(operation, whole, part, group)
                    seconds[index].append(barrier.time(rank, timed)[0])
                results.add(tuple(int(each.view(torch.int32).sum()) for each in (whole, part)))
            if len(results) > 1:
                raise CommandError(f"the threads changed the result of {name} on rank {rank}")
            # The first round touches new pages, and is when the engine times both ways.
            one, many = (slowest_rank(each[_CALLS_PER_ROUND:]) for each in seconds)
            cells = [*comparison.median_and_tail(one), *comparison.median_and_tail(many)]
            gain = statistics.median(one) / statistics.median(many)
            rows.append([f"{name}, {mib} MiB", *cells, f"{gain:.2f}"])
    comparison.report_table(
        f"{ranks} ranks, each pinned to {cores} cores, in µs.",
        ["Call", "1 thread, median", "99%", f"{cores} threads, median", "99%", "Speed-up"],
        rows,
    )


if __name__ == "__main__":
    main()
