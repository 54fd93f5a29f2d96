"""What a run measures. Nothing here needs PyTorch, so a bad flag is reported at once."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

# Calls that are posted together each need buffers of their own, or their results could not be
# checked. These bound a burst, but it may have two calls whatever their size.
_BURST_CALLS = 32
_BURST_BYTES = 64 << 20


class Payload(enum.Enum):
    """What a size means to a collective."""

    NONE = enum.auto()
    WHOLE = enum.auto()
    # The size is that of the larger buffer, which holds an equal part for each rank.
    PARTS = enum.auto()
    # The size is that of one message, and the root has a buffer for each other rank's.
    MESSAGES = enum.auto()


COLLECTIVES = {
    "all_reduce": Payload.WHOLE,
    "reduce": Payload.WHOLE,
    "broadcast": Payload.WHOLE,
    "all_gather": Payload.PARTS,
    "all_gather_base": Payload.PARTS,
    "gather": Payload.PARTS,
    "scatter": Payload.PARTS,
    "reduce_scatter": Payload.PARTS,
    "reduce_scatter_base": Payload.PARTS,
    "all_to_all": Payload.PARTS,
    "all_to_all_single": Payload.PARTS,
    "all_to_allv": Payload.PARTS,
    "incast": Payload.MESSAGES,
    "multicast": Payload.WHOLE,
    "send_recv": Payload.WHOLE,
    "barrier": Payload.NONE,
}

# Bytes per element, by PyTorch's name for the type.
DTYPES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "bool": 1,
}

DTYPE_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "char": "int8",
    "byte": "uint8",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}


@dataclass(frozen=True)
class Case:
    """One call, as one rank makes it."""

    collective: str
    dtype: str
    # The number of elements in the larger buffer.
    elements: int
    # A rank of the group. For a trace's send or recv, the peer.
    root: int = 0
    # The elements for and from each rank, where a trace's all_to_all is uneven.
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.elements * DTYPES[self.dtype]

    @property
    def title(self) -> str:
        return f"{self.collective}, {self.dtype}" if self.elements else self.collective


@dataclass(frozen=True)
class Sweep:
    """A whole run. A count of None is chosen for each case from the time that its calls take."""

    ranks: int
    cases: Sequence[Case]
    timed_calls: int | None = None
    warmup_calls: int | None = None
    blocking: bool = True
    checks: bool = True
    device: str = "cpu"
    shared: bool = False
    # Rank r is in group r modulo this, and all groups run at once.
    group_count: int = 1
    pt2pt: str | None = None
    window: int = 100

    def burst(self, case: Case) -> int:
        """How many calls are posted before any is waited for."""
        if self.blocking:
            return 1
        max_calls = min(max(_BURST_BYTES // max(case.size, 1), 2), _BURST_CALLS)
        if self.timed_calls is None:
            return max_calls
        bursts = -(-self.timed_calls // max_calls)
        return -(-self.timed_calls // bursts)


def list_cases(
    collectives: Sequence[str],
    dtypes: Sequence[str],
    sizes: Sequence[int],
    ranks: int,
    root: int = 0,
) -> list[Case]:
    """Each combination once, with sizes rounded to whole elements and equal parts."""
    cases = []
    for collective in collectives:
        payload = COLLECTIVES[collective]
        if payload is Payload.NONE:
            cases.append(Case(collective, dtypes[0], 0))
            continue
        parts = ranks if payload is Payload.PARTS else 1
        messages = ranks - 1 if payload is Payload.MESSAGES else 1
        for dtype in dtypes:
            for size in sizes:
                per_part = max(size // (DTYPES[dtype] * parts), 1)
                cases.append(Case(collective, dtype, per_part * parts * messages, root))
    return list(dict.fromkeys(cases))
