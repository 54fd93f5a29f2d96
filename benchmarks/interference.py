"""Measures what one call costs the others: beside a huge one, and among 100,000 small ones."""

import gc
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import comparison
from ucc_rs._cli.bench.measure import slowest_rank
from ucc_rs._cli.errors import CommandError
from ucc_rs._cli.launch import Groups, new_group
from ucc_rs._cli.start_barrier import StartBarrier

_BACKENDS = ("ucc_rs", "gloo")
_TARGET_MS = 50
_TAG_COUNTS = (25_000, 100_000, 400_000)
_FUTURES = 100_000

Post = Callable[[dist.ProcessGroup], dist.Work]


def main() -> None:
    flags = comparison.read_flags(__doc__, rounds=3)
    if flags.np != 2:
        raise SystemExit("error: this benchmark takes 2 ranks")
    comparison.start(2, _BACKENDS, partial(_run, flags.rounds))


def _run(rounds: int, barrier: StartBarrier, groups: Groups) -> None:
    pairs = [(new_group(name), new_group(name)) for name in _BACKENDS]
    rows = []
    for title, make in _HUGE_CALLS.items():
        worst = [0.0] * len(pairs)
        for index in comparison.interleave(len(pairs), rounds):
            worst[index] = max(worst[index], _worst_latency_beside(make(), *pairs[index]))
        rows.append([title, *(f"{seconds * 1e3:.1f}" for seconds in worst)])
    comparison.report_table(
        f"The slowest 1 MiB all_reduce on group B while group A runs a huge call, in ms (target: "
        f"{_TARGET_MS}).",
        ["On group A", *_BACKENDS],
        rows,
    )

    group = pairs[0][0]
    # Python's collector would go through all pending Works again and again.
    gc.disable()
    comparison.report_table(
        "Distinct tags that are received in reverse: the CPU seconds of the busier rank.",
        ["First to post", *(f"{count:,}" for count in _TAG_COUNTS)],
        [
            [title, *(f"{_reversed_tags(group, count, first):.2f}" for count in _TAG_COUNTS)]
            for first, title in enumerate(["The sender", "The receiver"])
        ],
    )
    comparison.report_table(
        "Receives whose futures have an empty callback (target: under 16 threads).",
        ["Futures", "Most threads of ucc_rs"],
        [[f"{_FUTURES:,}", f"{_peak_threads(group):.0f}"]],
    )


def _all_reduce(tensor: torch.Tensor) -> Post:
    return lambda group: group.allreduce([tensor])


def _sparse() -> Post:
    count = 8_000_000
    indices = torch.randint(1 << 40, (1, count))
    tensor = torch.sparse_coo_tensor(indices, torch.ones(count), (1 << 40,), check_invariants=False)
    return _all_reduce(tensor)


def _transposed() -> Post:
    return _all_reduce(torch.ones(8192, 16384).t())


_HUGE_CALLS = {"Sparse, 8 million entries": _sparse, "Transposed, 512 MiB": _transposed}


def _worst_latency_beside(post_huge: Post, a: dist.ProcessGroup, b: dist.ProcessGroup) -> float:
    """Calls on `b` until the huge call has ended on both ranks. The time to post that counts."""
    tensor, worst = torch.zeros(1 << 18), 0.0
    dist.barrier(b)
    began = time.perf_counter()
    # Behind another call, so that the thread that drives the group prepares it, not the poster.
    works = [a.allreduce([torch.ones(1)]), post_huge(a)]
    while tensor[0] < 2:
        tensor[0] = works[-1].is_completed()
        b.allreduce([tensor]).wait()
        worst = max(worst, time.perf_counter() - began)
        time.sleep(0.002)
        began = time.perf_counter()
    works[-1].wait()
    return slowest_rank([worst])[0]


def _reversed_tags(group: dist.ProcessGroup, count: int, first: int) -> float:
    rank = group.rank()
    tensors = (torch.zeros(count) if rank else torch.arange(float(count))).split(1)
    dist.barrier()
    began = time.process_time()
    if rank != first:
        dist.barrier()
    if rank == 0:
        works = [group.send([tensors[tag]], 1, tag) for tag in range(count)]
    else:
        works = [group.recv([tensors[tag]], 0, tag) for tag in reversed(range(count))]
    if rank == first:
        dist.barrier()
    for work in works:
        work.wait()
    seconds = time.process_time() - began
    if not torch.equal(torch.cat(tensors), torch.arange(float(count))):
        raise CommandError("ucc_rs matched a wrong tag")
    return slowest_rank([seconds])[0]


def _peak_threads(group: dist.ProcessGroup) -> float:
    tensor, most = torch.zeros(1), 0
    receives = range(_FUTURES * group.rank())
    futures = [group.recv([tensor], 0, 0).get_future().then(lambda _: None) for _ in receives]
    dist.barrier()
    for _ in range(_FUTURES - len(futures)):
        group.send([tensor], 1, 0).wait()
    for future in futures:
        while not future.done():
            most = max(most, _our_threads())
    return slowest_rank([most])[0]


def _our_threads() -> int:
    """Counted by name, because the process also has Gloo's threads."""
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            count += (task / "comm").read_text().startswith("ucc_rs")
    return count


if __name__ == "__main__":
    main()
