"""What a trace of any format asks each rank to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .sweep import DTYPES, Case


@dataclass(frozen=True)
class Group:
    # None for the default group.
    name: str | None
    members: Sequence[int]


@dataclass(frozen=True)
class Call:
    location: str
    case: Case
    group: Group
    request: str | None
    # An isend or irecv, which must not block even with --z 1: its peer may be posting one too.
    is_async: bool = False
    is_batched: bool = False


@dataclass(frozen=True)
class Batch:
    """Posts the batched messages that came before."""

    request: str | None


@dataclass(frozen=True)
class Wait:
    request: str | None
    group_name: str | None


@dataclass(frozen=True)
class Gemm:
    dtype: str
    rows: int
    inner: int
    columns: int
    count: int

    @property
    def memory(self) -> int:
        elements = (self.rows + self.columns) * self.inner + self.rows * self.columns
        return elements * DTYPES[self.dtype]


@dataclass(frozen=True)
class EmbeddingLookup:
    tables: int
    rows: int
    width: int
    batch: int
    bag: int
    backward: bool
    count: int

    @property
    def memory(self) -> int:
        """Bytes for the tables, and for each lookup a row of gradient and copies of its index."""
        return self.tables * (self.rows + self.batch * self.bag) * (4 * self.width + 24)


Action = Call | Batch | Wait | Gemm | EmbeddingLookup


@dataclass(frozen=True)
class Trace:
    path: Path
    groups: Sequence[Group]
    # By rank.
    actions: Sequence[Sequence[Action]]
    files: Sequence[Path]
    # Only for a trace that PyTorch has recorded: what it is, and then each thing that was assumed.
    notes: Sequence[str] = ()
