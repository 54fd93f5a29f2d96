"""Turns the ranks' records of one call into what each of them replays."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..sweep import COLLECTIVES, Case, Payload
from .calls import RecordedCall, dtype_named
from .matching import Operation

_ROOTED = ("reduce", "broadcast", "gather", "scatter")


def make_cases(operation: Operation, assumed: Counter[str]) -> dict[int, Case]:
    """By global rank."""
    members, calls = operation.members, list(operation.calls.values())
    first, ranks = calls[0], len(members)
    if first.kind == "barrier":
        return dict.fromkeys(members, Case("barrier", "uint8", 0))
    dtype, is_exact = dtype_named(next((c.event.dtype for c in calls if c.event.dtype), None))
    assumed["dtype"] += not is_exact
    assumed["coalesced"] += "coalesced" in first.event.name

    if first.kind == "send":
        sender, receiver = operation.calls
        return {
            sender: Case("send", dtype, first.whole or 0, members.index(receiver)),
            receiver: Case("recv", dtype, first.whole or 0, members.index(sender)),
        }
    if first.kind == "all_to_all":
        return dict(zip(members, _all_to_all(calls, dtype, assumed), strict=True))

    elements = (first.part or 0) * ranks if first.whole is None else first.whole
    if COLLECTIVES[first.kind] is Payload.PARTS:
        assumed["parts"] += elements % ranks > 0 or len({call.part for call in calls}) > 1
        elements += -elements % ranks
    root = 0
    if first.kind in _ROOTED:
        roots = {call.event.root for call in calls}
        if (named := roots.pop()) in range(ranks) and not roots:
            root = named or 0
        else:
            assumed["root"] += 1
    return dict.fromkeys(members, Case(first.kind, dtype, elements, root))


def _all_to_all(calls: Sequence[RecordedCall], dtype: str, assumed: Counter[str]) -> list[Case]:
    ranks, events = len(calls), [call.event for call in calls]
    inputs, outputs = [call.whole or 0 for call in calls], [event.outputs for event in events]
    splits = [event.sends or () for event in events]
    is_even = len({*inputs, *outputs} - {None}) == 1 and inputs[0] % ranks == 0
    if all(len(split) == ranks for split in splits):
        rows = [_divide(total, split) for total, split in zip(inputs, splits, strict=True)]
    else:
        assumed["splits"] += not is_even or any(event.sends != () for event in events)
        left = [output or 0 for output in outputs]
        has_outputs = None not in outputs and sum(left) == sum(inputs)
        rows = []
        for total in inputs:
            rows.append(_divide(total, left if has_outputs else [1] * ranks))
            left = [room - taken for room, taken in zip(left, rows[-1], strict=True)]
    if len({each for row in rows for each in row}) == 1:
        return [Case("all_to_all_single", dtype, inputs[0])] * ranks
    return [
        Case("all_to_allv", dtype, max(sum(row), sum(column)), sends=row, receives=column)
        for row, column in zip(rows, zip(*rows, strict=True), strict=True)
    ]


def _divide(total: int, weights: Sequence[int]) -> tuple[int, ...]:
    """Whole shares of `total`, in proportion to `weights`. Equal ones, if those are all zero."""
    weights = weights if any(weights) else [1] * len(weights)
    weight = sum(weights)
    ends = [total * so_far // weight for so_far in accumulate(weights, initial=0)]
    return tuple(end - start for start, end in pairwise(ends))
