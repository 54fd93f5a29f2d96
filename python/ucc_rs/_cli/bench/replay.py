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
from .schedule import Finish, Placed, Post, Program, Schedule, Step
from .table import Row
from .trace import Group, Lookup, Product
from .trial import Allocate, AllOf, Pending, Trial


def time_replay(
    bench: Bench, schedule: Schedule, after_round: Callable[[], object]
) -> Iterator[list[Row]]:
    """For each kind of step and then for the whole trace, one row for each backend."""
    program = schedule.programs[bench.rank]
    stage = _Stage(bench, program)
    players = []
    for backend, world in bench.groups:
        groups = {
            group: world if group.name is None else new_group(backend, group.members)
            for group in schedule.groups
        }
        players.append(_Player(bench, backend, program, stage, groups))
    tasks = [Task(f"the trace on {p.backend}", p.play, is_right=p.check) for p in players]
    tallies = [_tally(each) for each in schedule.programs]
    totals = bench.measure(tasks, max(sizes["total"] for _, sizes in tallies), after_round)

    names = dict.fromkeys(_name(step) for each in schedule.programs for step in each.steps)
    for name in [*names, "total"]:
        figures = {
            "calls": max(calls[name] for calls, _ in tallies),
            "bytes": max(sizes[name] for _, sizes in tallies),
        }
        rows = []
        for player, total in zip(players, totals, strict=True):
            times = [spent[name] / 1e3 for spent in player.history[-total.runs :]]
            median = total.slowest if name == "total" else statistics.median(slowest_rank(times))
            rows.append(Row(player.backend, name, "", {**figures, "us": median}))
        yield rows


class _Stage:
    """The buffers and kernels, which all backends share."""

    def __init__(self, bench: Bench, program: Program) -> None:
        slots = {
            slot: bench.tensors.zeros(elements, getattr(torch, slot[0]))
            for slot, elements in program.slots.items()
        }
        self.trials: dict[Placed, Trial] = {}
        self.kernels: dict[Product | Lookup, Callable[[], None]] = {}
        for step in program.steps:
            if isinstance(step, Post):
                for each in step.calls:
                    case, members = each.call.case, each.call.group.members
                    self.trials[each] = Trial(case, members, _carve(slots[each.slot]), each.turn)
            elif not isinstance(step, Finish) and step not in self.kernels:
                self.kernels[step] = make_kernel(step, bench.tensors.device)


class _Player:
    def __init__(
        self,
        bench: Bench,
        backend: str,
        program: Program,
        stage: _Stage,
        groups: Mapping[Group, dist.ProcessGroup],
    ) -> None:
        self.backend = backend
        # For each replay, the nanoseconds in each kind of step.
        self.history: list[Counter[str]] = []
        self._bench, self._stage, self._groups = bench, stage, groups
        self._pending: dict[Post, Pending] = {}
        self._steps = [(step, _name(step), self._action(step)) for step in program.steps]

    def play(self) -> None:
        spent: Counter[str] = Counter()
        for _, name, action in self._steps:
            start = time.perf_counter_ns()
            action()
            spent[name] += time.perf_counter_ns() - start
        self.history.append(spent)

    def check(self) -> bool:
        """Raises in place of returning False, to name the entry."""
        trials = self._stage.trials
        for step, _, action in self._steps:
            for each in step.calls if isinstance(step, Post) else ():
                trials[each].rewrite_input()
            action()
            ended = step.post if isinstance(step, Finish) else step
            if isinstance(ended, Post) and ended not in self._pending:
                for each in ended.calls:
                    if not trials[each].result_is_right():
                        raise CommandError(
                            f"{each.call.place}: {each.call.case.collective} on {self.backend} "
                            f"gave a wrong result on rank {self._bench.rank}"
                        )
        return True

    def _action(self, step: Step) -> Callable[[], object]:
        if isinstance(step, Finish):
            return lambda: self._pending.pop(step.post).wait()
        if not isinstance(step, Post):
            return self._stage.kernels[step]
        trials = [self._stage.trials[each] for each in step.calls]
        first = step.calls[0].call
        group = self._groups[first.group]
        call, post = trials[0].call_on(group), trials[0].post_on(group)
        if first.is_batched:
            batch = [dist.P2POp(*message, group) for trial in trials for message in trial.messages]
            post = partial(_post_batch, batch)
            call = lambda: post().wait()  # noqa: E731
        if step.blocking:
            return self._bench.tensors.finishing(call)
        return lambda: self._pending.setdefault(step, post())


def _post_batch(batch: list[dist.P2POp]) -> Pending:
    return AllOf(dist.batch_isend_irecv(batch))


def _carve(buffer: torch.Tensor) -> Allocate:
    def allocate(elements: int, _dtype: torch.dtype) -> torch.Tensor:
        nonlocal buffer
        piece, buffer = buffer[:elements], buffer[elements:]
        return piece

    return allocate


def _name(step: Step) -> str:
    if isinstance(step, Post):
        return step.name
    return {Finish: "wait", Product: "gemm", Lookup: "emb_lookup"}[type(step)]


def _tally(program: Program) -> tuple[Counter[str], Counter[str]]:
    """The calls and the bytes of each kind of step."""
    calls: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for step in program.steps:
        for name in (_name(step), "total"):
            calls[name] += step.count if isinstance(step, Product | Lookup) else 1
            if isinstance(step, Post):
                sizes[name] += sum(each.call.case.size for each in step.calls)
    return calls, sizes
