"""What a run measures. Nothing here needs PyTorch, so a bad flag is reported at once."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass


class Payload(enum.Enum):
    """What a size means to a collective."""

    NONE = enum.auto()
    WHOLE = enum.auto()
    # The size is that of the larger buffer, which holds an equal part for each rank.
    PARTS = enum.auto()


COLLECTIVES = {
    "all_reduce": Payload.WHOLE,
    "broadcast": Payload.WHOLE,
    "all_gather": Payload.PARTS,
    "all_gather_base": Payload.PARTS,
    "reduce_scatter": Payload.PARTS,
    "reduce_scatter_base": Payload.PARTS,
    "all_to_all": Payload.PARTS,
    "all_to_all_single": Payload.PARTS,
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


@dataclass(frozen=True)
class Case:
    """One row of the results."""

    collective: str
    dtype: str
    elements: int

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


def list_cases(
    collectives: Sequence[str], dtypes: Sequence[str], sizes: Sequence[int], ranks: int
) -> list[Case]:
    """Each combination once, with sizes rounded to whole elements and equal parts."""
    cases = []
    for collective in collectives:
        payload = COLLECTIVES[collective]
        if payload is Payload.NONE:
            cases.append(Case(collective, dtypes[0], 0))
            continue
        parts = ranks if payload is Payload.PARTS else 1
        for dtype in dtypes:
            for size in sizes:
                per_part = max(size // (DTYPES[dtype] * parts), 1)
                cases.append(Case(collective, dtype, per_part * parts))
    return list(dict.fromkeys(cases))
