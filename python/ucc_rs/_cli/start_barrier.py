"""Starts a timed call on all ranks together, without using the backend that is being timed."""

import mmap
import os
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

_Result = TypeVar("_Result")

# Each rank writes one 8-byte counter, on a cache line of its own.
_COUNTERS_PER_LINE = 16
# A rank that is done spins this long before it sleeps. Sleeping frees its core for a rank or a
# backend thread that is still busy. Spinning keeps the core awake between short calls.
_SPIN_NS = 50_000
_SLEEP_SECONDS = 50e-6


class StartBarrier(Protocol):
    def time(self, rank: int, call: Callable[[], _Result]) -> tuple[float, _Result]:
        """Start `call` on all ranks together, and return this rank's seconds and result.

        It returns only once all ranks are done, so that its next work cannot slow their calls.
        """


class SharedMemoryBarrier:
    """Counters in shared memory. Create it first and then fork the ranks."""

    def __init__(self, ranks: int) -> None:
        memory = mmap.mmap(-1, ranks * _COUNTERS_PER_LINE * 8)
        self._arrivals = memoryview(memory).cast("q")[::_COUNTERS_PER_LINE]
        # Yielding costs a rank its place in the scheduler's queue, which makes Gloo's threads
        # stall more often. So ranks yield only if they have to share cores.
        self._yields = ranks > len(os.sched_getaffinity(0))

    def time(self, rank: int, call: Callable[[], _Result]) -> tuple[float, _Result]:
        arrivals = self._arrivals
        ready = arrivals[rank] + 1
        arrivals[rank] = ready
        while min(arrivals) < ready:
            if self._yields:
                os.sched_yield()

        start = time.perf_counter_ns()
        result = call()
        end = time.perf_counter_ns()

        arrivals[rank] = ready + 1
        while min(arrivals) <= ready:
            if time.perf_counter_ns() - end > _SPIN_NS:
                time.sleep(_SLEEP_SECONDS)
            elif self._yields:
                os.sched_yield()
        return (end - start) / 1e9, result
