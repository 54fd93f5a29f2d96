"""One round: its groups, its endless program and its fault, all drawn from a seed."""

import itertools
import random
import re
from dataclasses import dataclass, replace

from harness.calls import Case
from harness.operations import OPERATIONS

# A kill must be noticed long before its timeout. Only the timeout can reveal a stop.
KILL_TIMEOUT = 30.0
STOP_TIMEOUT = 1.5

_SHORT_STALL = 0.02

# Element counts that are sent inline, eagerly, by rendezvous, and in several segments.
_COUNTS = [1, 1, 7, 7, 1000, 1000, 20_000, 100_000]

# The last is too long to be staged under the engine's lock.
_SHAPES = [(3, 5), (40, 25), (200, 100), (600, 501)]
_LAYOUTS = ["dense", "transposed", "every_other", "shared", "shared"]
# PyTorch's coalescing manager would capture a callback's calls, and messages have no order.
_BESIDE_CALLBACKS = sorted(name for name in OPERATIONS if not re.search("coalesc|send", name))


@dataclass(frozen=True)
class Collective:
    group: int
    case: Case


@dataclass(frozen=True)
class Chain:
    """A collective whose future has a chain of callbacks, and the call that follows it."""

    group: int
    first: Case
    posted: tuple[Case, ...]
    """What each callback posts. With none, one callback waits for `later` instead."""
    later: Case
    attaches_last: bool
    """Whether `later` is posted before the callbacks are attached."""
    stalling: tuple[int, ...]
    stall: float
    """These ranks sleep for so long in the first callback."""


@dataclass(frozen=True)
class Message:
    group: int
    source: int
    target: int
    count: int
    tag: int
    from_any: bool


@dataclass(frozen=True)
class Round:
    seed: str
    groups: tuple[tuple[int, ...], ...]
    """The members of each group. The first is the world."""
    fault: str
    victims: tuple[int, ...]
    lead: int
    delay: float
    """The fault comes this long after the first victim has begun batch number `lead`."""
    early_exit: int | None
    """A rank that exits as soon as it has its error, without destroying its groups."""

    @property
    def timeout(self):
        return STOP_TIMEOUT if self.fault == "stop" else KILL_TIMEOUT

    def batches(self):
        """Yields (style, calls). Ranks post their share of a batch, then wait for all of it.

        All ranks follow one order, so the program cannot deadlock.
        """
        draw, tags = random.Random(f"{self.seed} program"), itertools.count(1)
        long_stalls = self._long_stalls()
        while True:
            style = draw.choice(["blocking", "wait", "future", "callback"])
            if style == "callback":
                length = draw.randint(1, 2)
                yield style, [self._draw_chain(draw, tags, long_stalls) for _ in range(length)]
                continue
            length = 1 if style == "blocking" else draw.randint(1, 3)
            yield style, [self._draw_call(draw, next(tags)) for _ in range(length)]

    def _long_stalls(self):
        """The stalls that make the ranks vote, as they do after half of the timeout or after 3 s.

        A rank outside a stalling group runs ahead and waits for all of its stalls in one call, so
        together they stay well within the timeout.
        """
        stall = min(self.timeout / 2, 3) + 0.05
        return itertools.repeat(stall, int(0.65 * self.timeout / stall))

    def _draw_call(self, draw, tag):
        group, count = draw.randrange(len(self.groups)), draw.choice(_COUNTS)
        if draw.random() < 0.4:
            source, target = draw.sample(self.groups[group], 2)
            # A receive from any rank depends on no rank in particular, so only a fault within its
            # own group ends it early.
            return Message(group, source, target, count, tag, group == 0 and draw.random() < 0.3)
        return Collective(group, _draw_case(draw, sorted(OPERATIONS), tag))

    def _draw_chain(self, draw, tags, long_stalls):
        group = draw.randrange(len(self.groups))
        first, later, *posted = (
            _draw_case(draw, _BESIDE_CALLBACKS, next(tags)) for _ in range(draw.randint(2, 4))
        )
        members = self.groups[group]
        stall = draw.choices([0, _SHORT_STALL, "long"], [4, 4, 1])[0]
        if stall == "long":
            stall = next(long_stalls, _SHORT_STALL)
        stalling = draw.choice([members, (draw.choice(members),)])
        return Chain(group, first, tuple(posted), later, draw.random() < 0.3, stalling, stall)


def _draw_case(draw, operations, seed):
    case = Case(draw.choice(operations), (draw.choice(_COUNTS),), root=draw.randrange(8), seed=seed)
    if draw.random() < 0.6:
        return case
    shape, layouts = draw.choices(_SHAPES, [3, 3, 3, 1])[0], draw.choices(_LAYOUTS, k=2)
    return replace(case, shape=shape, input_layout=layouts[0], output_layout=layouts[1])


def draw_round(seed, placement):
    draw, ranks = random.Random(seed), range(placement.size)
    subgroups = [
        tuple(sorted(draw.sample(ranks, draw.randint(2, placement.size - 1))))
        for _ in range(draw.randint(0, 2))
    ]
    fault = draw.choices(["kill", "kill host", "stop"], [6, not placement.is_one_host, 3])[0]
    victims = (draw.choice(ranks),)
    if fault == "kill host":
        host = placement.ranks[victims[0]].host
        victims = tuple(rank for rank in ranks if placement.ranks[rank].host == host)
    survivors = [rank for rank in ranks if rank not in victims]
    return Round(
        seed=seed,
        groups=(tuple(ranks), *subgroups),
        fault=fault,
        victims=victims,
        lead=draw.randrange(10),
        delay=draw.choice([0, 0, 0.005, 0.005, 0.02, 0.02, 1]) * draw.random(),
        early_exit=draw.choice(survivors) if draw.random() < 0.1 else None,
    )
