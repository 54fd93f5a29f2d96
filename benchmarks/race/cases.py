"""What is timed, and the targets that the times are held against."""

from dataclasses import dataclass, replace

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)
# The least speed-up wanted at the smallest size, with two ranks.
SMALLEST_TARGET = 0.95


@dataclass(frozen=True)
class Case:
    operation: str
    # The size of a rank's larger buffer.
    bytes: int
    dtype: str = "float32"
    is_shared: bool = False

    @property
    def calls(self) -> int:
        return min(max(64 * MIB // self.bytes, 3), 500)

    def plain(self) -> "Case":
        """The case in which the other libraries do the same work."""
        return replace(self, dtype="float32", is_shared=False)


@dataclass(frozen=True)
class Row:
    """Cases that differ only in size."""

    operation: str
    dtype: str = "float32"
    is_shared: bool = False
    smallest: int = 0
    # The least speed-up wanted with two ranks: in the geometric mean, and in the worst case above
    # the smallest size.
    target: tuple[float, float] | None = None

    @property
    def title(self) -> str:
        notes = [self.dtype] * (self.dtype != "float32") + ["shared"] * self.is_shared
        return ", ".join([self.operation, *notes])

    def case(self, size: int) -> Case | None:
        if size < self.smallest:
            return None
        return Case(self.operation, size, self.dtype, self.is_shared)


COMPARED = (
    Row("all_reduce", target=(2.0, 1.3)),
    Row("all_reduce", is_shared=True, smallest=64 * KIB, target=(4.5, 2.5)),
    Row("reduce_scatter", target=(2.0, 1.3)),
    Row("reduce_scatter", is_shared=True, smallest=64 * KIB),
    Row("all_gather", target=(1.3, 1.05)),
    Row("all_gather", is_shared=True, smallest=64 * KIB),
    Row("all_to_all", target=(1.3, 1.05)),
    Row("broadcast", target=(1.25, 1.0)),
    Row("broadcast", is_shared=True, smallest=64 * KIB),
    Row("send_recv", target=(1.25, 1.0)),
    Row("send_recv", is_shared=True, smallest=64 * KIB),
)
HALF_PRECISION = (
    Row("all_reduce", "bfloat16", smallest=MIB),
    Row("all_reduce", "float16", smallest=MIB),
)
COPY = Row("copy", smallest=64 * KIB)
