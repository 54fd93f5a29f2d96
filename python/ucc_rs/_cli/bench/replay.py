"""Replays a trace on every backend.

A timed replay makes only the trace's calls. Each round ends with one more, which also writes
every input and checks every result.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..errors import CommandError
from ..launch import new_group
from .kernels import make_kernel
from .measure import Bench, Task, quartiles, slowest_rank
from .prepared_case import Allocate, PreparedCase, Waitable, post_batch
from .schedule import Finish, Post, Program, Schedule, ScheduledCall, Step
from .table import Quartiles, Row
from .trace import EmbeddingLookup, Gemm, Group

_Key = TypeVar("_Key")


class _Distinct(NamedTuple):
    """Calls that are equal in these are reported together."""

    name: str
    dtype: str
    ranks: int
    # The most that any of its ranks moves.
    size: int


def time_replay(
    bench: Bench, schedule: Schedule, after_round: Callable[[], object]
) -> tuple[list[list[Row]], list[list[Row]]]:
    """Rows for each kind of step and the whole trace, and for each distinct call, by backend."""
    program = schedule.programs[bench.rank]
    workspace = _Workspace(bench, program)
    replayers = []
    for backend, world in bench.groups:
        groups = {
            group: world if group.name is None else new_group(backend, group.members)
            for group in schedule.groups
        }
        replayers.append(_Replayer(bench, backend, program, workspace, groups))
    tasks = [Task(f"the trace on {p.backend}", p.replay, is_correct=p.check) for p in replayers]
    counts = [_count_steps(each) for each in schedule.programs]
    totals = bench.measure(tasks, max(sizes["total"] for _, sizes in counts), after_round)

    def time_in(positions: Sequence[int]) -> list[Quartiles]:
        """For each backend, the slowest rank's time in some steps. These are this rank's."""
        runs = (each.history[-total.runs :] for each, total in zip(replayers, totals, strict=True))
        spent = ([sum(run[at] for at in positions) / 1e3 for run in own] for own in runs)
        return [quartiles(slowest_rank(own)) for own in spent]

    def rows(name: str, dtype: str, times: Sequence[Quartiles], **figures: int) -> list[Row]:
        return [
            Row(each.backend, name, dtype, {**figures, "us": us.median}, {"time (µs)": us})
            for each, us in zip(replayers, times, strict=True)
        ]

    kinds = []
    positions = _positions(map(_name, program.steps))
    for name in [
        *dict.fromkeys(_name(s) for each in schedule.programs for s in each.steps),
        "total",
    ]:
        times = [each.quartiles for each in totals] if name == "total" else time_in(positions[name])
        calls, size = (max(each[which][name] for each in counts) for which in (0, 1))
        kinds.append(rows(name, "", times, calls=calls, bytes=size))

    distinct, most = _distinct_calls(schedule)
    posts = (step.post if isinstance(step, Finish) else step for step in program.steps)
    positions_of = _positions(distinct.get(post) for post in posts)
    each_call = []
    for key, calls in most.items():
        times = [us.per(calls) for us in time_in(positions_of[key])]
        each_call.append(
            rows(key.name, key.dtype, times, ranks=key.ranks, bytes=key.size, calls=calls)
        )
    return kinds, each_call


def _positions(keys: Iterable[_Key]) -> defaultdict[_Key, list[int]]:
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return positions


def _distinct_calls(schedule: Schedule) -> tuple[dict[Step, _Distinct], Counter[_Distinct]]:
    """What each rank's posts count as, and the most of each that one rank makes."""
    posts = [[step for step in each.steps if isinstance(step, Post)] for each in schedule.programs]
    # The ranks' parts in one all_to_all differ in size.
    largest: Counter[tuple[Group, int]] = Counter()
    for each in (post.calls[0] for own in posts for post in own):
        if each.call.case.sends:
            place = each.call.group, each.sequence
            largest[place] = max(largest[place], each.call.case.size)

    def key(post: Post) -> _Distinct:
        first, size = post.calls[0], sum(each.call.case.size for each in post.calls)
        case, group = first.call.case, first.call.group
        size = largest[group, first.sequence] if case.sends else size
        ranks = 2 if case.collective in ("send", "recv") else len(group.members)
        return _Distinct(post.name, "" if post.name == "barrier" else case.dtype, ranks, size)

    distinct: dict[Step, _Distinct] = {post: key(post) for own in posts for post in own}
    most: Counter[_Distinct] = Counter()
    for own in posts:
        most |= Counter(distinct[post] for post in own)
    return distinct, most


class _Workspace:
    """The buffers and kernels, which all backends share."""

    def __init__(self, bench: Bench, program: Program) -> None:
        slots = {
            slot: bench.tensors.zeros(elements, getattr(torch, slot[0]))
            for slot, elements in program.slots.items()
        }
        self.prepared: dict[ScheduledCall, PreparedCase] = {}
        self.kernels: dict[Gemm | EmbeddingLookup, Callable[[], None]] = {}
        for step in program.steps:
            if isinstance(step, Post):
                for each in step.calls:
                    case, members = each.call.case, each.call.group.members
                    allocate = _slicing_allocator(slots[each.slot])
                    self.prepared[each] = PreparedCase(case, members, allocate, each.sequence)
            elif not isinstance(step, Finish) and step not in self.kernels:
                self.kernels[step] = make_kernel(step, bench.tensors.device)


class _Replayer:
    def __init__(
        self,
        bench: Bench,
        backend: str,
        program: Program,
        workspace: _Workspace,
        groups: Mapping[Group, dist.ProcessGroup],
    ) -> None:
        self.backend = backend
        # For each replay, the nanoseconds in each step.
        self.history: list[list[int]] = []
        self._bench, self._workspace, self._groups = bench, workspace, groups
        self._pending: dict[Post, Waitable] = {}
        self._steps = [(step, self._action(step)) for step in program.steps]

    def replay(self) -> None:
        spent = []
        for _, action in self._steps:
            start = time.perf_counter_ns()
            action()
            spent.append(time.perf_counter_ns() - start)
        self.history.append(spent)

    def check(self) -> bool:
        """Raises in place of returning False, to name the entry."""
        prepared = self._workspace.prepared
        for step, action in self._steps:
            for each in step.calls if isinstance(step, Post) else ():
                prepared[each].rewrite_input()
            action()
            ended = step.post if isinstance(step, Finish) else step
            if isinstance(ended, Post) and ended not in self._pending:
                for each in ended.calls:
                    if not prepared[each].is_correct():
                        raise CommandError(
                            f"{each.call.location}: {each.call.case.collective} on {self.backend} "
                            f"gave a wrong result on rank {self._bench.rank}"
                        )
        return True

    def _action(self, step: Step) -> Callable[[], object]:
        if isinstance(step, Finish):
            return lambda: self._pending.pop(step.post).wait()
        if not isinstance(step, Post):
            return self._workspace.kernels[step]
        prepared = [self._workspace.prepared[each] for each in step.calls]
        first = step.calls[0].call
        group = self._groups[first.group]
        call, post = prepared[0].call_on(group), prepared[0].post_on(group)
        if first.is_batched:
            batch = [dist.P2POp(*message, group) for each in prepared for message in each.messages]
            post = partial(post_batch, batch)
            call = lambda: post().wait()  # noqa: E731
        if step.blocking:
            return self._bench.tensors.synchronized(call)
        return lambda: self._pending.setdefault(step, post())


def _slicing_allocator(buffer: torch.Tensor) -> Allocate:
    def allocate(elements: int, _dtype: torch.dtype) -> torch.Tensor:
        nonlocal buffer
        head, buffer = buffer[:elements], buffer[elements:]
        return head

    return allocate


def _name(step: Step) -> str:
    if isinstance(step, Post):
        return step.name
    return {Finish: "wait", Gemm: "gemm", EmbeddingLookup: "emb_lookup"}[type(step)]


def _count_steps(program: Program) -> tuple[Counter[str], Counter[str]]:
    """The calls and the bytes of each kind of step."""
    calls: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for step in program.steps:
        for name in (_name(step), "total"):
            calls[name] += step.count if isinstance(step, Gemm | EmbeddingLookup) else 1
            if isinstance(step, Post):
                sizes[name] += sum(each.call.case.size for each in step.calls)
    return calls, sizes
