"""Times all_reduce and a send between two ranks, beside Gloo and NCCL, and judges the targets."""

import sys
import time
from collections.abc import Callable, Mapping
from statistics import median

import torch
import torch.distributed as dist

import ucc_rs
from harness import device

from ..facts import gpu_count, nccl_variables
from ..part import settings, table, write
from ..ranks import (
    MIB,
    exchange,
    join,
    leave,
    new_group,
    pattern,
    peer_route,
    placement_for,
    require_equal,
    run_ranks,
    synchronize,
)

# A call's name and its bytes.
Case = tuple[str, int]
# Seconds, by backend and case.
Times = Mapping[str, Mapping[Case, float]]

CASES = [(call, size * MIB) for call in ("all_reduce", "send") for size in (1, 16, 128)]
TIMES_GLOO = {("all_reduce", 16 * MIB): 10, ("all_reduce", 128 * MIB): 30}
MOST_SECONDS = {("send", 128 * MIB): 0.001}
# Long enough for both ranks to learn the start before it comes.
LEAD_SECONDS = 0.002


def latest(moment: float) -> float:
    both = torch.tensor([moment], dtype=torch.float64)
    dist.all_reduce(both, dist.ReduceOp.MAX)
    return both.item()


def time_once(call: Callable[[], object]) -> float:
    """From a common start until both devices are done. The ranks read one machine's clock."""
    synchronize()
    start = latest(time.monotonic()) + LEAD_SECONDS
    while time.monotonic() < start:
        pass
    call()
    synchronize()
    return latest(time.monotonic()) - start


def time_case(group: dist.ProcessGroup, where: torch.device, case: Case, calls: int) -> float:
    (name, size), rank = case, group.rank()
    source = pattern(size, rank).to(where)
    tensor = torch.empty_like(source)

    def call() -> None:
        if name == "all_reduce":
            dist.all_reduce(tensor, group=group)
        elif rank == 0:
            dist.send(tensor, 1, group)
        else:
            dist.recv(tensor, 0, group)

    times = []
    # The first call allocates and loads kernels.
    for _ in range(1 + calls):
        tensor.copy_(source)
        times.append(time_once(call))
    expected = pattern(size, 0) + (pattern(size, 1) if name == "all_reduce" else 0)
    require_equal(tensor, expected, name)
    return median(times[1:])


def verdicts(times: Times) -> dict[Case, tuple[str, bool]]:
    """Each target with what was measured, and whether it is met."""
    ours, found = times["ucc_rs"], {}
    for case, least in TIMES_GLOO.items():
        ratio = times["gloo"][case] / ours[case]
        found[case] = (f"{least} times Gloo: {ratio:.1f}", ratio >= least)
    for case, most in MOST_SECONDS.items():
        found[case] = (f"under {most * 1e3:g} ms: {ours[case] * 1e3:.2f}", ours[case] < most)
    return found


def write_times(times: Times, routes: str) -> None:
    is_stand_in = settings().is_stand_in
    judged = verdicts(times) if "gloo" in times and not is_stand_in else {}
    rows = []
    for case in times["ucc_rs"]:
        cells = [f"{each[case] * 1e6:,.0f}" if case in each else "" for each in times.values()]
        target, is_met = judged.get(case, ("", False))
        verdict = target and f"{target}, {'met' if is_met else '**missed**'}"
        rows.append([case[0], f"{case[1] // MIB} MiB", *cells, verdict])
    if is_stand_in:
        note = "The times are simulated, so no target is judged. Gloo's tensors are on the CPU."
    elif gpu_count() == 1:
        note = "The ranks take turns on one GPU. NCCL is not made for that, so its times are poor."
    else:
        note = "Each rank has a GPU of its own. The targets were set for two ranks on one H100."
    method = (
        "Median microseconds from a common start until both ranks' devices are done, so a send "
        "counts until the receiver has it. Gloo cannot send a GPU's tensors."
    )
    write(method, note, table(["Call", "Size", *times, "Target"], rows), routes)


def as_rank(rank: int, size: int) -> Times:
    is_stand_in = settings().is_stand_in
    cases = [case for case in CASES if case[1] == MIB or not is_stand_in]
    ours = join()
    exchange(ours, MIB)
    times: dict[str, dict[Case, float]] = {}

    def measure(backend: str, group: dist.ProcessGroup, where: torch.device, calls: int) -> None:
        chosen = [case for case in cases if (backend, case[0]) != ("gloo", "send")]
        times[backend] = {case: time_case(group, where, case, calls) for case in chosen}
        if rank == 0:
            route = ucc_rs.describe(ours)["devices"]["collectives"]["route"]
            write_times(times, f"all_reduce took `{route}`. Sends took {peer_route(ours)}.")

    measure("ucc_rs", ours, device.mine(), 3 if is_stand_in else 21)
    measure("gloo", new_group("gloo"), torch.device("cpu") if is_stand_in else device.mine(), 9)
    # Last, so that the other times are written if it hangs.
    if nccl_variables() and not is_stand_in:
        measure("nccl", new_group("nccl"), device.mine(), 3)
    leave()
    return times


def main() -> None:
    times, _ = run_ranks(as_rank, placement_for("cuda_ipc", nccl_variables() or ()))
    if not settings().is_stand_in and not all(is_met for _, is_met in verdicts(times).values()):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
