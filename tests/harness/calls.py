"""One call of any operation, prepared from a description and checked against the model."""

import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from harness import model
from harness.layouts import Watched
from harness.operations import OPERATIONS, REDUCTIONS

STYLES = ["blocking", "wait", "future", "poll"]


@dataclass(frozen=True)
class Case:
    operation: str
    shape: tuple[int, ...] = (5,)
    """The shape of one rank's part. Uneven operations vary its first dimension."""
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    root: int = 0
    input_layout: str = "dense"
    output_layout: str = "dense"
    seed: int = 0


def reduce_op(name, rank):
    if name == "PREMUL_SUM":
        return dist._make_nccl_premul_sum(model.premul_factor(rank))
    return getattr(dist.ReduceOp, name)


def finish(handle, style):
    """Waits for a Work in the given style. Some coalesced calls only return a future."""
    if not isinstance(handle, dist.Work) or style in ("blocking", "wait"):
        handle.wait()
    elif style == "future":
        handle.get_future().wait()
    else:
        while not handle.is_completed():
            time.sleep(0.0002)


class Call:
    """This rank's share of a case. Operations build their arguments with its methods."""

    def __init__(self, case, group=None):
        self.case, self.group = case, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks = range(self.size)
        self.root = case.root % self.size
        self.is_root = self.rank == self.root
        self.op = reduce_op(case.op, self.rank)
        self._expectations = []
        self._handles = []
        self._start = OPERATIONS[case.operation](self)

    def part(self, source, target=0, *, uneven=None):
        """What `source` contributes for `target`. Parts with the same `uneven` match in size."""
        case, shape = self.case, self.case.shape
        if uneven is not None:
            shape = ((shape[0], 0, shape[0] // 2 + 1, shape[0] + 3)[uneven % 4], *shape[1:])
        op = case.op if case.operation in REDUCTIONS else None
        return model.values(shape, case.dtype, op, case.seed, source, target)

    def total(self, target=0, *, uneven=None):
        parts = [self.part(source, target, uneven=uneven) for source in self.ranks]
        return model.reduced(self.case.op, parts)

    def input(self, content):
        return self._watch("an input", content, content, self.case.input_layout)

    def output(self, expected, *, initial=None):
        if initial is None:
            # Every element starts out wrong, and is still a valid bool.
            flipped = expected.contiguous().view(-1).view(torch.uint8) ^ 1
            initial = flipped.view(expected.dtype).view(expected.shape)
        return self._watch("an output", initial, expected, self.case.output_layout)

    def _watch(self, role, initial, expected, layout):
        watched = Watched(initial, layout)
        self._expectations.append((role, watched, expected))
        return watched.tensor

    def start(self, style):
        handles = self._start(group=self.group, async_op=style != "blocking")
        if style != "blocking":
            assert handles is not None, f"{self.case} returned nothing to wait for"
            self._handles = handles if isinstance(handles, list) else [handles]
        return self

    def future(self):
        (work,) = self._handles
        return work.get_future()

    def finish(self, style):
        for handle in self._handles:
            finish(handle, style)
        for role, watched, expected in self._expectations:
            watched.assert_holds(expected, f"{self.case}, {style}: {role}")


def check(case, group=None, style="blocking"):
    Call(case, group).start(style).finish(style)


def check_usable(group=None):
    check(Case("all_reduce", seed=99), group)


def gathered(value, group=None):
    values = torch.empty(dist.get_world_size(group), dtype=torch.int64)
    dist.all_gather_into_tensor(values, torch.tensor([value]), group=group)
    return values.tolist()
