"""The buffers of one case on one rank, the call to time, and the result that it must give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .pattern import Pattern, make_patterns
from .sweep import Case

# Newer PyTorch renames these two, and warns at each use of an old name.
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
# How far apart in its pattern a rank's parts for different ranks start.
_PART_OFFSET = 101

Allocate = Callable[[int, torch.dtype], torch.Tensor]
# A part of a buffer, the pattern that it holds, and how far into that pattern it starts.
_Region = tuple[torch.Tensor, Pattern, int]


class Waitable(Protocol):
    def wait(self) -> object: ...


@dataclass
class WorkList:
    works: Sequence[Waitable]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def post_batch(batch: list[dist.P2POp]) -> WorkList:
    return WorkList(dist.batch_isend_irecv(batch) if batch else [])


class PreparedCase:
    """A case with its buffers. All backends share one, so that they work on the same memory.

    `members` are the group's ranks in the world. They must all pass the same `phase`, which is
    the offset into the data pattern.
    """

    def __init__(
        self, case: Case, members: Sequence[int], allocate: Allocate, phase: int = 0
    ) -> None:
        self._members, self._phase = members, phase
        self._rank, self._ranks = members.index(dist.get_rank()), len(members)
        dtype: torch.dtype = getattr(torch, case.dtype)
        self._new: Callable[[int], torch.Tensor] = lambda elements: allocate(elements, dtype)
        whole = self._new(case.elements)
        self._patterns, self._sum = make_patterns(self._ranks, dtype, whole.device)
        self._inputs: list[_Region] = []
        self._outputs: list[_Region] = []
        # Where the call is made of messages: dist.isend or dist.irecv, the tensor and the peer.
        self.messages: list[tuple[Callable[..., Any], torch.Tensor, int]] = []
        self._call = self._bind_call(case, whole)

    def call_on(self, group: dist.ProcessGroup) -> Callable[[], object]:
        return partial(self._call, group=group)

    def post_on(self, group: dist.ProcessGroup) -> Callable[[], Waitable]:
        return partial(self._call, group=group, async_op=True)

    def rewrite_input(self) -> None:
        """Write new values, so that no backend gains from lines that a peer's cache still has."""
        self._phase += 1
        for part, pattern, offset in self._inputs:
            pattern.write(part, self._phase + offset)

    def is_correct(self) -> bool:
        return all(
            pattern.matches(part, self._phase + offset) for part, pattern, offset in self._outputs
        )

    def _bind_call(self, case: Case, whole: torch.Tensor) -> Callable[..., Any]:
        root, is_root = self._members[case.root], self._rank == case.root
        length = case.elements // self._ranks
        match case.collective:
            case "barrier":
                return dist.barrier
            case "all_reduce":
                self._expect(whole, self._sum)
                return partial(dist.all_reduce, self._input(whole))
            case "reduce":
                if is_root:
                    self._expect(whole, self._sum)
                return partial(dist.reduce, self._input(whole), root)
            case "broadcast":
                self._expect(whole, self._patterns[case.root])
                return partial(dist.broadcast, self._input(whole), root)
            case "all_gather":
                parts = self._expect_from_each(whole)
                return partial(dist.all_gather, parts, self._input(self._new(length)))
            case "all_gather_base":
                self._expect_from_each(whole)
                return partial(_all_gather_single, whole, self._input(self._new(length)))
            case "gather":
                outputs = self._expect_from_each(whole) if is_root else None
                return partial(dist.gather, self._input(self._new(length)), outputs, root)
            case "scatter":
                part = self._new(length)
                self._expect(part, self._patterns[case.root], self._rank * length)
                inputs = self._split(self._input(whole)) if is_root else None
                return partial(dist.scatter, part, inputs, root)
            case "reduce_scatter" | "reduce_scatter_base":
                part = self._new(length)
                self._expect(part, self._sum, self._rank * length)
                if case.collective == "reduce_scatter":
                    return partial(dist.reduce_scatter, part, self._split(self._input(whole)))
                return partial(_reduce_scatter_single, part, self._input(whole))
            case "all_to_all" | "all_to_all_single" | "all_to_allv":
                return self._bind_all_to_all(case, whole)
        self._list_messages(case, whole)
        return self._exchange

    def _bind_all_to_all(self, case: Case, whole: torch.Tensor) -> Callable[..., Any]:
        even = [case.elements // self._ranks] * self._ranks
        sends, receives = list(case.sends or even), list(case.receives or even)
        source, output = whole[: sum(sends)], self._new(sum(receives))
        inputs, outputs = list(source.split(sends)), list(output.split(receives))
        for peer in range(self._ranks):
            self._input(inputs[peer], peer * _PART_OFFSET)
            self._expect(outputs[peer], self._patterns[peer], self._rank * _PART_OFFSET)
        if case.collective == "all_to_all":
            return partial(dist.all_to_all, outputs, inputs)
        splits = (receives, sends) if case.sends or case.collective == "all_to_allv" else ()
        return partial(dist.all_to_all_single, output, source, *splits)

    def _list_messages(self, case: Case, whole: torch.Tensor) -> None:
        others = [rank for rank in range(self._ranks) if rank != case.root]
        match case.collective, self._rank == case.root:
            case "send", _:
                self._send(whole, [case.root])
            case ("recv", _) | ("multicast", False):
                self._receive(whole, case.root)
            case "multicast", True:
                self._send(whole, others)
            case "incast", True:
                for peer, part in zip(others, whole.chunk(len(others)), strict=True):
                    self._receive(part, peer)
            case "incast", False:
                self._send(whole.chunk(len(others))[0], [case.root])
            case "send_recv", _:
                if self._rank % 2:
                    self._receive(whole, self._rank - 1)
                elif self._rank + 1 < self._ranks:
                    self._send(whole, [self._rank + 1])
            case _:
                raise AssertionError(f"no call for {case.collective}")

    def _exchange(self, group: dist.ProcessGroup, async_op: bool = False) -> Waitable:
        works = WorkList([post(tensor, peer, group) for post, tensor, peer in self.messages])
        if not async_op:
            works.wait()
        return works

    def _send(self, tensor: torch.Tensor, peers: Sequence[int]) -> None:
        self._input(tensor)
        self.messages += [(dist.isend, tensor, self._members[peer]) for peer in peers]

    def _receive(self, tensor: torch.Tensor, peer: int) -> None:
        self._expect(tensor, self._patterns[peer])
        self.messages.append((dist.irecv, tensor, self._members[peer]))

    def _input(self, tensor: torch.Tensor, offset: int = 0) -> torch.Tensor:
        self._inputs.append((tensor, self._patterns[self._rank], offset))
        return tensor

    def _expect(self, tensor: torch.Tensor, pattern: Pattern, offset: int = 0) -> None:
        self._outputs.append((tensor, pattern, offset))

    def _split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return list(tensor.tensor_split(self._ranks))

    def _expect_from_each(self, output: torch.Tensor) -> list[torch.Tensor]:
        parts = self._split(output)
        for part, pattern in zip(parts, self._patterns, strict=True):
            self._expect(part, pattern)
        return parts
