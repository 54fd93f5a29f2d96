"""What PyTorch records about communication, in terms that both kinds of trace share.

A call leaves up to three events, each inside the one before: the dispatcher's `c10d::` operator,
the backend's `record_param_comms`, and its annotation, such as `nccl:all_reduce`. Which of them
are there, and what each holds, depends on the backend and on the version of PyTorch.
"""

import enum
import json
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import CommandError
from ..trace_entry import normalize_name

# A step has far fewer. This bounds the memory that a file takes, and the time of a replay.
_MAX_EVENTS = 100_000
# More than any job has.
_MAX_RANKS = 1 << 20
_RECORD = "record_param_comms"
_OPERATOR_PREFIX = "c10d::"
_ANNOTATION = re.compile(r"(?:\w*ccl|gloo|mpi|ucc|ucc_rs):\w")
# By the start of a name, once it is normalized. The first that fits counts.
_KINDS = {
    "allreducebarrier": "barrier",
    "allreduce": "all_reduce",
    "allgatherbase": "all_gather_base",
    "allgatherinto": "all_gather_base",
    "allgathersingle": "all_gather_base",
    "allgather": "all_gather",
    "reducescatterbase": "reduce_scatter_base",
    "reducescattertensor": "reduce_scatter_base",
    "reducescattersingle": "reduce_scatter_base",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "monitoredbarrier": "barrier",
    **{name: name for name in ("reduce", "broadcast", "gather", "scatter", "barrier")},
    **{name: name for name in ("send", "recv")},
}


class Source(enum.IntEnum):
    OPERATOR = enum.auto()
    RECORD = enum.auto()
    ANNOTATION = enum.auto()


@dataclass(frozen=True)
class Argument:
    """One input of an event."""

    # The elements of each of its tensors. None if they were not recorded.
    sizes: Sequence[int] | None = None
    dtype: str | None = None
    # That of a number, a flag or a list of numbers.
    value: Any = None


@dataclass
class Event:
    """A field is None where the event does not tell it."""

    source: Source
    name: str
    thread: Hashable
    # In any unit that orders a file's events.
    start: float
    end: float
    kind: str | None = None
    dtype: str | None = None
    inputs: int | None = None
    outputs: int | None = None
    # In proportion to the elements for each rank. Empty for an even split.
    sends: Sequence[int] | None = None
    receives: Sequence[int] | None = None
    # The root or the peer, as a rank of the group. It is -1 for a receive from any rank.
    root: int | None = None
    is_async: bool | None = None
    group_name: str | None = None
    group_size: int | None = None
    members: Sequence[int] | None = None


@dataclass
class Recording:
    """One rank's file."""

    name: str
    rank: int | None = None
    world_size: int | None = None
    # The ranks of each group that the file lists, by the group's name.
    groups: dict[str, Sequence[int]] = field(default_factory=dict)
    lists_groups: bool = False
    events: list[Event] = field(default_factory=list)

    def add(self, event: Event) -> None:
        if len(self.events) == _MAX_EVENTS:
            raise CommandError(
                f"{self.name} has over {_MAX_EVENTS:,} events of communication. Record fewer "
                "steps: one is enough."
            )
        self.events.append(event)

    def add_groups(self, configs: Sequence[Any]) -> None:
        for config in configs:
            self.lists_groups = True
            ranks = counts(config.get("ranks"))
            size = config.get("pg_size", config.get("group_size"))
            # The list is left empty for a group of all ranks.
            if ranks == () and size:
                self.world_size = self.world_size or count(size)
            elif ranks and size in (None, len(ranks)):
                self.groups[str(config.get("pg_name"))] = ranks


def source_of(name: object) -> Source | None:
    """None for the many events that are not about communication."""
    if name == _RECORD:
        return Source.RECORD
    if not isinstance(name, str) or ":" not in name or kind_of(name) is None:
        return None
    if name.startswith(_OPERATOR_PREFIX):
        return Source.OPERATOR
    return Source.ANNOTATION if _ANNOTATION.match(name) else None


def kind_of(name: str) -> str | None:
    word = normalize_name(name.rpartition(":")[2])
    return next((kind for start, kind in _KINDS.items() if word.startswith(start)), None)


def count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def counts(value: Any) -> tuple[int, ...] | None:
    """A list, which may be text. None if it is absent, or if PyTorch has shortened it."""
    if isinstance(value, str):
        value = None if not value or "..." in value else json.loads(value)
    return None if value is None else tuple(map(count, value))


def strided(start: Any, stride: Any, size: int | None) -> Sequence[int] | None:
    """A group's ranks. PyTorch writes -1 or nothing where they are not evenly spaced."""
    if (
        not size
        or size > _MAX_RANKS
        or start is None
        or start < 0
        or (size > 1 and (stride or 0) < 1)
    ):
        return None
    step = count(stride) if size > 1 else 1
    return range(count(start), start + size * step, step)


def read_arguments(event: Event, arguments: Sequence[Argument]) -> None:
    """Fills in an operator or an annotation from its inputs."""
    event.kind = kind_of(event.name)
    totals = [sum(each.sizes) if each.sizes else None for each in arguments] + [None, None]
    event.dtype = next((each.dtype for each in arguments if each.dtype), None)
    if event.source is Source.ANNOTATION:
        # Its inputs are the call's input tensors.
        known = [total for total in totals if total is not None]
        event.inputs = sum(known) if known else None
        return

    # These positions are the same in every version. New arguments have come after them.
    values = [each.value for each in arguments] + [None] * 5
    event.is_async = next((value for value in values if isinstance(value, bool)), None)
    if event.kind in ("all_reduce", "reduce", "broadcast", "send", "recv"):
        event.inputs = event.outputs = totals[0]
    else:
        event.outputs, event.inputs = totals[:2]
    position = {"broadcast": 2, "send": 2, "recv": 2, "reduce": 3, "gather": 3, "scatter": 3}
    if "any_source" in event.name:
        event.root = -1
    elif event.kind in position and values[position[event.kind]] is not None:
        event.root = count(values[position[event.kind]])
    if event.name.endswith(("::allgather_", "::reduce_scatter_")) and arguments[1:]:
        event.group_size = len(arguments[event.kind == "reduce_scatter"].sizes or ()) or None
    if event.name.endswith("alltoall_base_"):
        event.receives, event.sends = counts(values[3]), counts(values[4])
    elif event.kind == "all_to_all" and arguments[1:]:
        event.receives, event.sends = arguments[0].sizes, arguments[1].sizes
