"""The buffers of one case on one rank, the call to time, and the result that it must give."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from .pattern import Pattern, make_patterns
from .sweep import Case

# Newer PyTorch renames these two, and warns at each use of an old name.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# Each piece of the output, the pattern that it must hold, and how far into that pattern it starts.
_Expected = list[tuple[torch.Tensor, Pattern, int]]


class Trial:
    """All backends share one trial, so that they work on the same memory."""

    def __init__(self, case: Case) -> None:
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._dtype: torch.dtype = getattr(torch, case.dtype)
        self._patterns, self._sum = make_patterns(self._ranks, self._dtype)
        self._phase = 0
        self._input, self._call, self._expected = self._arrange(case)

    def call_on(self, group: dist.ProcessGroup) -> Callable[[], object]:
        return partial(self._call, group=group)

    def rewrite_input(self) -> None:
        """Write new values, so that no backend gains from lines that a peer's cache still has."""
        self._phase += 1
        self._patterns[self._rank].write(self._input, self._phase)

    def result_is_right(self) -> bool:
        return all(
            pattern.matches(piece, self._phase + offset)
            for piece, pattern, offset in self._expected
        )

    def _arrange(self, case: Case) -> tuple[torch.Tensor, Callable[..., Any], _Expected]:
        whole = torch.zeros(case.elements, dtype=self._dtype)
        length = case.elements // self._ranks
        own_offset = self._rank * length
        call: Callable[..., Any]
        match case.collective:
            case "barrier":
                return whole, dist.barrier, []
            case "all_reduce":
                return whole, partial(dist.all_reduce, whole), [(whole, self._sum, 0)]
            case "broadcast":
                return whole, partial(dist.broadcast, whole, 0), [(whole, self._patterns[0], 0)]
            case "send_recv":
                peer = self._rank ^ 1
                if peer == self._ranks:
                    return whole, lambda group: None, []
                if self._rank < peer:
                    return whole, partial(dist.send, whole, peer), []
                return whole, partial(dist.recv, whole, peer), [(whole, self._patterns[peer], 0)]
            case "all_gather":
                part, parts = whole.new_zeros(length), self._split(whole)
                return part, partial(dist.all_gather, parts, part), self._from_each(whole, 0)
            case "all_gather_base":
                part = whole.new_zeros(length)
                return part, partial(_all_gather_single, whole, part), self._from_each(whole, 0)
            case "reduce_scatter":
                part = whole.new_zeros(length)
                call = partial(dist.reduce_scatter, part, self._split(whole))
                return whole, call, [(part, self._sum, own_offset)]
            case "reduce_scatter_base":
                part = whole.new_zeros(length)
                call = partial(_reduce_scatter_single, part, whole)
                return whole, call, [(part, self._sum, own_offset)]
            case "all_to_all":
                output = torch.zeros_like(whole)
                call = partial(dist.all_to_all, self._split(output), self._split(whole))
                return whole, call, self._from_each(output, own_offset)
            case "all_to_all_single":
                output = torch.zeros_like(whole)
                call = partial(dist.all_to_all_single, output, whole)
                return whole, call, self._from_each(output, own_offset)
        raise AssertionError(f"no trial for {case.collective}")

    def _split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return list(tensor.chunk(self._ranks))

    def _from_each(self, output: torch.Tensor, offset: int) -> _Expected:
        pairs = zip(self._split(output), self._patterns, strict=True)
        return [(part, pattern, offset) for part, pattern in pairs]
