"""Test data that is quick to write and to check, and differs by rank, position and call."""

from collections.abc import Iterator
from functools import cache

import torch

# A prime, so that data which is off by a whole chunk or a rank's part does not match.
_PERIOD = 4099
# A sum up to this is exact in every type, whatever the order in which a backend adds.
_MAX_SUM = 127


class Pattern:
    """An endless repetition of one row of values, read from the offset `phase`."""

    def __init__(self, row: torch.Tensor) -> None:
        self._twice = row.repeat(2)

    def write(self, tensor: torch.Tensor, phase: int) -> None:
        for region, values in self._regions(tensor, phase):
            region.copy_(values)

    def matches(self, tensor: torch.Tensor, phase: int) -> bool:
        return all(
            torch.equal(region, values.expand_as(region))
            for region, values in self._regions(tensor, phase)
        )

    def _regions(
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
        largest = max(_MAX_SUM // ranks, 1)
        rows = torch.randint(largest + 1, (ranks, _PERIOD), generator=generator)
        # In a large job, only some of the ranks add to each position.
        rows *= (torch.arange(ranks)[:, None] + torch.arange(_PERIOD)) % ranks < _MAX_SUM
    return [Pattern(row.to(device, dtype)) for row in rows], Pattern(rows.sum(0).to(device, dtype))
