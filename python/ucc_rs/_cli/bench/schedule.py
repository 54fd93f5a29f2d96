"""Turns a trace into each rank's steps, and refuses one whose ranks do not fit together.

A backend might hang or abort on such a trace, and could not name the entry.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, zip_longest
from pathlib import Path

from ..errors import CommandError
from .sweep import DTYPES
from .trace import Action, Batch, Call, EmbeddingLookup, Gemm, Group, Trace, Wait

# The calls of a channel pair up in order: a group's collectives, or its messages from one of its
# ranks to another.
_Channel = tuple[Group, tuple[int, int] | None]
# A dtype and a number. Calls that are never in flight together share the buffer of one slot.
Slot = tuple[str, int]


@dataclass(frozen=True, eq=False)
class ScheduledCall:
    call: Call
    slot: Slot
    # Its position among its channel's calls, which is the same on every rank.
    sequence: int


@dataclass(frozen=True, eq=False)
class Post:
    """One call, or one batch of messages."""

    calls: Sequence[ScheduledCall]
    request: str | None
    blocking: bool

    @property
    def name(self) -> str:
        first = self.calls[0].call
        return "batch_isend_irecv" if first.is_batched else first.case.collective


@dataclass(frozen=True)
class Finish:
    """Waits for an asynchronous post."""

    post: Post


Step = Post | Finish | Gemm | EmbeddingLookup


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    # The number of elements in each slot's buffer.
    slots: dict[Slot, int] = field(default_factory=dict)

    @property
    def memory(self) -> int:
        """The bytes needed. Buffers count twice, to allow for the backend's own copies."""
        kernels = {step for step in self.steps if isinstance(step, Gemm | EmbeddingLookup)}
        buffers = sum(DTYPES[dtype] * elements for (dtype, _), elements in self.slots.items())
        return 2 * buffers + sum(kernel.memory for kernel in kernels)


@dataclass(frozen=True)
class Schedule:
    path: Path
    groups: Sequence[Group]
    # By rank.
    programs: Sequence[Program]
    notes: Sequence[str]


def make_schedule(trace: Trace, blocking: bool) -> Schedule:
    programs = [_make_program(each, rank, blocking) for rank, each in enumerate(trace.actions)]
    if not any(program.steps for program in programs):
        raise CommandError(f"--replay: {str(trace.path)!r} has no call to replay")
    _check_calls_match(trace)
    _check_for_deadlock(programs)
    return Schedule(trace.path, trace.groups, programs, trace.notes)


def _make_program(actions: Sequence[Action], rank: int, blocking: bool) -> Program:
    program = Program()
    pending: list[Post] = []
    batch: list[ScheduledCall] = []
    busy: set[Slot] = set()
    sequences: Counter[_Channel] = Counter()

    def assign_slot(call: Call) -> ScheduledCall:
        slot = next(slot for n in count() if (slot := (call.case.dtype, n)) not in busy)
        busy.add(slot)
        # An input and an output.
        program.slots[slot] = max(program.slots.get(slot, 0), 2 * call.case.elements)
        sequences[channel := _channel(call, rank)] += 1
        return ScheduledCall(call, slot, sequences[channel])

    def start(post: Post) -> None:
        program.steps.append(post)
        if post.blocking:
            busy.difference_update(each.slot for each in post.calls)
        else:
            pending.append(post)

    def finish(posts: Sequence[Post]) -> None:
        for post in posts:
            program.steps.append(Finish(post))
            pending.remove(post)
            busy.difference_update(each.slot for each in post.calls)

    for action in actions:
        match action:
            case Call(is_batched=True):
                if batch and batch[0].call.group != action.group:
                    raise CommandError(f"{action.location}: a batch cannot mix groups")
                batch.append(assign_slot(action))
            case Call():
                start(Post([assign_slot(action)], action.request, blocking and not action.is_async))
            case Batch():
                if batch:
                    start(Post(batch, action.request, blocking))
                    batch = []
            case Wait():
                finish(_awaited(action, pending))
            case _:
                program.steps.append(action)
    if batch:
        raise CommandError(f'{batch[0].call.location}: no "batch_isend_irecv" entry posts it')
    finish(list(pending))
    return program


def _awaited(wait: Wait, pending: Sequence[Post]) -> list[Post]:
    """As in PARAM: the call with that request or, where the trace names none, the oldest."""
    posts = [post for post in pending if wait.group_name in (None, post.calls[0].call.group.name)]
    if wait.request is None or all(post.request is None for post in posts):
        return posts[:1]
    return [post for post in posts if post.request == wait.request]


def _channel(call: Call, rank: int) -> _Channel:
    own, peer = call.group.members.index(rank), call.case.root
    return call.group, {"send": (own, peer), "recv": (peer, own)}.get(call.case.collective)


def _ranks_of(channel: _Channel) -> Sequence[int]:
    group, ends = channel
    return group.members if ends is None else [group.members[end] for end in ends]


def _check_calls_match(trace: Trace) -> None:
    channels: dict[_Channel, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for rank, actions in enumerate(trace.actions):
        for call in (action for action in actions if isinstance(action, Call)):
            channels[_channel(call, rank)][rank].append(call)
    for channel, by_rank in channels.items():
        ranks = _ranks_of(channel)
        for found in zip_longest(*(by_rank[rank] for rank in ranks)):
            calls = [call for call in found if call is not None]
            if len(calls) < len(ranks):
                absent = ranks[found.index(None)]
                raise CommandError(f"{calls[0].location}: rank {absent} has no call to match it")
            for problem in _differences(calls, ranks):
                raise CommandError(problem)


def _differences(calls: Sequence[Call], ranks: Sequence[int]) -> Iterator[str]:
    for rank, call in zip(ranks, calls, strict=True):
        if _summary(call) != _summary(calls[0]):
            yield (
                f"{call.location}: rank {rank} has {_summary(call)} where rank {ranks[0]} has "
                f"{_summary(calls[0])} ({calls[0].location})"
            )
    if calls[0].case.collective.startswith("all_to_all"):
        for source, sender in enumerate(calls):
            for target, receiver in enumerate(calls):
                sent = _count(sender, sender.case.sends, target)
                expected = _count(receiver, receiver.case.receives, source)
                if sent != expected:
                    yield (
                        f"{sender.location}: rank {ranks[source]} sends {sent} elements to rank "
                        f"{ranks[target]}, which expects {expected}. Uneven splits need a folder "
                        "with a file for each rank, and must agree."
                    )


def _summary(call: Call) -> str:
    case = call.case
    if case.collective == "barrier":
        return "a barrier"
    if case.collective.startswith("all_to_all"):
        return f"{case.collective} of {case.dtype}"
    if case.collective in ("send", "recv"):
        return f"a message of {case.elements} {case.dtype}"
    root = f" with root {call.group.members[case.root]}" if case.root else ""
    return f"{case.collective} of {case.elements} {case.dtype}{root}"


def _count(call: Call, split: Sequence[int], index: int) -> int:
    return split[index] if split else call.case.elements // len(call.group.members)


def _check_for_deadlock(programs: Sequence[Program]) -> None:
    """Simulates the steps, with no call ending before all of its ranks have posted it."""
    posted: Counter[tuple[_Channel, int]] = Counter()

    def simulate(rank: int) -> Iterator[Call | None]:
        """Yields None after each step, and a call for as long as the rank waits for it."""
        for step in programs[rank].steps:
            if isinstance(step, Post):
                posted.update((_channel(each.call, rank), each.sequence) for each in step.calls)
                yield None
            post = step.post if isinstance(step, Finish) else step
            if isinstance(post, Post) and (post.blocking or isinstance(step, Finish)):
                for each in post.calls:
                    channel = _channel(each.call, rank)
                    while posted[channel, each.sequence] < len(_ranks_of(channel)):
                        yield each.call

    running = {rank: simulate(rank) for rank in range(len(programs))}
    while running:
        stuck = {}
        count_before = len(running)
        for rank, steps in list(running.items()):
            try:
                if call := next(steps):
                    stuck[rank] = call
            except StopIteration:
                del running[rank]
        if len(stuck) == count_before:
            waits = [f"rank {rank} waits at {call.location}" for rank, call in stuck.items()]
            raise CommandError(f"the trace would never end: {'; '.join(waits[:2])}")
