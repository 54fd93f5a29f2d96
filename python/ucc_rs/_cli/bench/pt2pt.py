"""PARAM's four tests of messages: ping, ping-pong, and bandwidth one way and both ways."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch.distributed as dist

from .measure import Bench, Task, checked_task, describe_task, percentile
from .prepared_case import PreparedCase, post_batch
from .sweep import Case
from .table import Row


def time_messages(bench: Bench, case: Case) -> list[Row]:
    pairs = 1 if bench.sweep.pt2pt == "one2one" else bench.sweep.ranks // 2
    # The ping and the reply. A rank outside the pairs has neither, and only joins the barrier.
    transfers = []
    if bench.rank < 2 * pairs:
        peer = (bench.rank + pairs) % (2 * pairs)
        for name in ("send", "recv") if bench.rank < peer else ("recv", "send"):
            message = replace(case, collective=name, root=peer)
            transfers.append(PreparedCase(message, bench.members, bench.tensors.zeros))

    window, named = bench.sweep.window, [(describe_task(case, b), g) for b, g in bench.groups]
    tests = [(what, some, group) for what, group in named for some in (transfers[:1], transfers)]
    latencies = [_latency_task(*test) for test in tests]
    windows = [_bandwidth_task(*test, window) for test in tests]
    times = bench.measure(latencies, case.size) + bench.measure(windows, case.size * window)
    means = [each.means[: 2 * pairs] for each in times]

    rows = []
    for index, (backend, _) in enumerate(bench.groups):
        ping, pingpong = means[2 * index :][:2]
        one_way, both_ways = means[len(latencies) + 2 * index :][:2]
        uni = [case.size * window / time / 1e3 for time in one_way]
        bi = [2 * case.size * window / time / 1e3 for time in both_ways]
        figures = {
            "bytes": case.size,
            **{f"ping_p{level}_us": percentile(ping, level) for level in (50, 75, 95)},
            **{f"pingpong_p{level}_us": percentile(pingpong, level) for level in (50, 75, 95)},
            "avg_uni_gb_s": statistics.fmean(uni),
            "avg_bi_gb_s": statistics.fmean(bi),
            # Both ends of a pair count its bytes.
            "total_uni_gb_s": sum(uni) / 2,
            "total_bi_gb_s": sum(bi) / 2,
        }
        one_window = times[len(latencies) + 2 * index].quartiles
        plotted = {
            "round trip (µs)": times[2 * index + 1].quartiles,
            "one way (GB/s)": one_window.bandwidth(case.size * window),
        }
        rows.append(Row(backend, case.collective, case.dtype, figures, plotted))
    return rows


def _latency_task(what: str, transfers: Sequence[PreparedCase], group: dist.ProcessGroup) -> Task:
    calls = [transfer.call_on(group) for transfer in transfers]
    return checked_task(what, lambda: [call() for call in calls], transfers)


def _bandwidth_task(
    what: str, transfers: Sequence[PreparedCase], group: dist.ProcessGroup, window: int
) -> Task:
    messages = [message for transfer in transfers for message in transfer.messages] * window
    batch = [dist.P2POp(*message, group, tag) for tag, message in enumerate(messages)]
    return checked_task(what, lambda: post_batch(batch).wait(), transfers)
