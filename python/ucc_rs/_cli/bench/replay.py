"""Replays a trace on every backend.

A timed replay makes only the trace's calls. Each round ends with one more, which also writes
every input and checks every result.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.distributed as dist

from ..errors import CommandError
from ..launch import new_group
from .kernels import make_kernel
from .measure import Bench, Task, slowest_rank
from .prepared_case import Allocate, PreparedCase, Waitable, post_batch
from .schedule import Finish, Post, Program, Schedule, ScheduledCall, Step
from .table import Row
from .trace import EmbeddingLookup, Gemm, Group


def time_replay(
    bench: Bench, schedule: Schedule, after_round: Callable[[], object]
) -> Iterator[list[Row]]:
    """For each kind of step and then for the whole trace, one row for each backend."""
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

    names = dict.fromkeys(_name(step) for each in schedule.programs for step in each.steps)
    for name in [*names, "total"]:
        figures = {
            "calls": max(calls[name] for calls, _ in counts),
            "bytes": max(sizes[name] for _, sizes in counts),
        }
        rows = []
        for replayer, total in zip(replayers, totals, strict=True):
            times = [spent[name] / 1e3 for spent in replayer.history[-total.runs :]]
            median = total.slowest if name == "total" else statistics.median(slowest_rank(times))
            rows.append(Row(replayer.backend, name, "", {**figures, "us": median}))
        yield rows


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
        # For each replay, the nanoseconds in each kind of step.
        self.history: list[Counter[str]] = []
        self._bench, self._workspace, self._groups = bench, workspace, groups
        self._pending: dict[Post, Waitable] = {}
        self._steps = [(step, _name(step), self._action(step)) for step in program.steps]

    def replay(self) -> None:
        spent: Counter[str] = Counter()
        for _, name, action in self._steps:
            start = time.perf_counter_ns()
            action()
            spent[name] += time.perf_counter_ns() - start
        self.history.append(spent)

    def check(self) -> bool:
        """Raises in place of returning False, to name the entry."""
        prepared = self._workspace.prepared
        for step, _, action in self._steps:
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
