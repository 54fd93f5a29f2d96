"""Finds which calls of different ranks belong together, and one order for them all."""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from .calls import RecordedCall

Members = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Operation:
    members: Members
    # By global rank. A message has its sender's call and then its receiver's.
    calls: Mapping[int, RecordedCall]


def match_calls(
    calls: Sequence[Sequence[RecordedCall]], groups: Sequence[Members], assumed: Counter[str]
) -> list[Operation]:
    """`groups` are those that the job is known to have, for calls that do not name theirs."""
    waiting = [defaultdict[Hashable, deque[RecordedCall]](deque) for _ in calls]
    for queues, own in zip(waiting, calls, strict=True):
        for call in own:
            queues[_signature(call)].append(call)
    largest_first = sorted(groups, key=len, reverse=True)
    groups_of = [[each for each in largest_first if rank in each] for rank in range(len(calls))]

    def partners(rank: int, call: RecordedCall) -> Iterator[tuple[Members, dict[int, Hashable]]]:
        """Each group in which the other ranks have such a call left, and the queues of those."""
        own = _signature(call)
        for members in _candidates(rank, call, groups_of[rank], len(calls)):
            if call.kind != "send":
                if all(waiting[member][own] for member in members):
                    yield members, dict.fromkeys(members, own)
                continue
            root, index = call.event.root, members.index(rank)
            for peer in members if root is None else members[root : root + 1]:
                wanted = (
                    ("recv", call.members, call.whole, source) for source in (index, -1, None)
                )
                found = next((each for each in wanted if waiting[peer][each]), None)
                if found is not None and peer != rank:
                    yield members, {rank: own, peer: found}

    operations = []
    for in_step in zip_longest(*calls):
        for rank, call in enumerate(in_step):
            queue = call and call.kind != "recv" and waiting[rank][_signature(call)]
            if not queue or queue[0] is not call:
                continue
            if not (fits := list(partners(rank, call))):
                queue.popleft()
                continue
            members, names = fits[0]
            if fits[1:] or members not in (call.members, *groups_of[rank]):
                assumed["peer" if call.kind == "send" else "group"] += 1
            parts = {peer: waiting[peer][name].popleft() for peer, name in names.items()}
            operations.append(Operation(members, parts))
    return operations


def order(operations: Sequence[Operation], ranks: int, assumed: Counter[str]) -> list[Operation]:
    """An order in which blocking calls cannot deadlock, as every rank follows it.

    It is each rank's own order too, unless the ranks had posted calls in different orders.
    """
    unsorted: list[list[tuple[int, Operation]]] = [[] for _ in range(ranks)]
    for operation in operations:
        for rank, call in operation.calls.items():
            unsorted[rank].append((call.number, operation))
    queues = [deque(each for _, each in sorted(own, key=lambda pair: pair[0])) for own in unsorted]
    ordered: list[Operation] = []
    while heads := list(dict.fromkeys(queue[0] for queue in queues if queue)):
        ready = [head for head in heads if all(queues[rank][0] is head for rank in head.calls)]
        if not ready:
            assumed["order"] += 1
            ready = [min(heads, key=lambda h: sum(queues[rank].index(h) for rank in h.calls))]
        for operation in ready:
            for rank in operation.calls:
                queues[rank].remove(operation)
        ordered += ready
    return ordered


def tile(rank: int, size: int, stride: int, ranks: int) -> Members:
    """The rank's group among groups of this size and stride, or all ranks if those do not fit."""
    if ranks % (size * stride):
        return tuple(range(ranks))
    first = rank - rank // stride % size * stride
    return tuple(range(first, first + size * stride, stride))


def _signature(call: RecordedCall) -> Hashable:
    """What is the same in every rank's part of one call."""
    if call.kind in ("send", "recv"):
        return call.kind, call.members, call.whole, call.event.root
    if call.kind == "all_to_all":
        return call.kind, call.members, call.event.group_name
    return (
        call.kind,
        call.members,
        call.event.group_name,
        call.part if call.whole is None else call.whole,
    )


def _candidates(
    rank: int, call: RecordedCall, groups: Sequence[Members], ranks: int
) -> list[Members]:
    if call.members is not None:
        return [call.members] if rank in call.members and call.members[-1] < ranks else []
    fitting = [members for members in groups if call.group_size in (None, len(members))]
    return fitting or [tile(rank, call.group_size or ranks, 1, ranks)]
