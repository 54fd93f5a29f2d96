"""PARAM's four tests of messages: ping, ping-pong, and bandwidth one way and both ways."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch.distributed as dist

from .measure import Bench, Task, describe_task, percentile
from .sweep import Case
from .table import Row
from .trial import AllOf, Trial, rewrite_inputs


def time_messages(bench: Bench, case: Case) -> list[Row]:
    pairs = 1 if bench.sweep.pt2pt == "one2one" else bench.sweep.ranks // 2
    # The way out and the way back. A rank outside the pairs only lines up with the others.
    legs = []
    if bench.rank < 2 * pairs:
        peer = (bench.rank + pairs) % (2 * pairs)
        for name in ("send", "recv") if bench.rank < peer else ("recv", "send"):
            leg = replace(case, collective=name, root=peer)
            legs.append(Trial(leg, bench.members, bench.tensors.zeros))

    window, named = bench.sweep.window, [(describe_task(case, b), g) for b, g in bench.groups]
    ways = (legs[:1], legs)
    latencies = [_in_sequence(what, way, group) for what, group in named for way in ways]
    windows = [_in_a_window(what, way, group, window) for what, group in named for way in ways]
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
        rows.append(Row(backend, case.collective, case.dtype, figures))
    return rows


def _in_sequence(what: str, legs: Sequence[Trial], group: dist.ProcessGroup) -> Task:
    calls = [leg.call_on(group) for leg in legs]
    return _checked(Task(what, lambda: [call() for call in calls]), legs)


def _in_a_window(what: str, legs: Sequence[Trial], group: dist.ProcessGroup, window: int) -> Task:
    messages = [message for leg in legs for message in leg.messages] * window
    batch = [dist.P2POp(*message, group, tag) for tag, message in enumerate(messages)]
    return _checked(Task(what, partial(_run_batch, batch)), legs)


def _run_batch(batch: list[dist.P2POp]) -> None:
    if batch:
        AllOf(dist.batch_isend_irecv(batch)).wait()


def _checked(task: Task, legs: Sequence[Trial]) -> Task:
    return replace(
        task,
        prepare=partial(rewrite_inputs, legs),
        is_right=lambda: all(leg.result_is_right() for leg in legs),
    )
