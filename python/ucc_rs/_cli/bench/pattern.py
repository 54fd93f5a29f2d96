"""Test data that is quick to write and to check, and differs by rank, position and call."""

from collections.abc import Iterator
from functools import cache

import torch

# A prime, so that data which lands a chunk or a part away from its place does not match.
_PERIOD = 4099
# A sum up to this is exact in every type, whatever the order in which a backend adds.
_LARGEST_SUM = 127


class Pattern:
    """An endless repetition of one row of values, which can be read from any phase."""

    def __init__(self, row: torch.Tensor) -> None:
        self._twice = row.repeat(2)

    def write(self, tensor: torch.Tensor, phase: int) -> None:
        for piece, values in self._pieces(tensor, phase):
            piece.copy_(values)

    def matches(self, tensor: torch.Tensor, phase: int) -> bool:
        return all(
            torch.equal(piece, values.expand_as(piece))
            for piece, values in self._pieces(tensor, phase)
        )

    def _pieces(
        self, tensor: torch.Tensor, phase: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        start = phase % _PERIOD
        rows, rest = divmod(tensor.numel(), _PERIOD)
        if rows:
            yield tensor[: rows * _PERIOD].view(rows, -1), self._twice[start : start + _PERIOD]
        yield tensor[rows * _PERIOD :], self._twice[start : start + rest]


@cache
def make_patterns(
    ranks: int, dtype: torch.dtype, device: torch.device
) -> tuple[list[Pattern], Pattern]:
    """Each rank's pattern, and their sum. Every rank gets the same answer."""
    generator = torch.Generator().manual_seed(0)
    if dtype is torch.bool:
        # Mostly false, or the sum (an OR) would be true everywhere.
        rows = torch.randint(2 * ranks, (ranks, _PERIOD), generator=generator) == 0
    else:
        largest = max(_LARGEST_SUM // ranks, 1)
        rows = torch.randint(largest + 1, (ranks, _PERIOD), generator=generator)
        # In a large job, only some of the ranks add to each position.
        rows *= (torch.arange(ranks)[:, None] + torch.arange(_PERIOD)) % ranks < _LARGEST_SUM
    return [Pattern(row.to(device, dtype)) for row in rows], Pattern(rows.sum(0).to(device, dtype))
