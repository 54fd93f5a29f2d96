"""Merges one rank's events into its calls."""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import islice

from ..sweep import DTYPE_ALIASES, DTYPES
from .events import Event, Recording, Source

# C++'s names, with no spaces, where they differ from Python's.
_CPP_DTYPES = {"longint": "int64", "longlong": "int64", "shortint": "int16"}
_CPP_DTYPES |= {"unsignedchar": "uint8", "signedchar": "int8"}
# Types that the benchmark lacks, and those that move the same bytes.
_SUBSTITUTES = {
    r"float8|float4|q?u?int8": "uint8",
    r"complex<?half|uint32|unsignedint": "float32",
    r"complex<?float|uint64|longunsigned|unsignedlong": "float64",
    r"uint16|shortunsigned|unsignedshort": "float16",
}
# Gloo's threads may start calls out of order, by about as many as there are threads.
_MAX_REORDERING = 16


@dataclass(eq=False)
class RecordedCall:
    """One rank's part in a call. A field is None where its file does not tell."""

    kind: str
    # Its position among the rank's calls, from 1.
    number: int
    event: Event
    # The elements of the larger buffer, and of the part that belongs to one rank.
    whole: int | None
    part: int | None
    group_size: int | None
    members: tuple[int, ...] | None

    @property
    def has_size(self) -> bool:
        return self.kind == "barrier" or (self.whole, self.part) != (None, None)


def list_calls(recording: Recording) -> list[RecordedCall]:
    outermost: list[Event] = []
    open_events: dict[Hashable, Event] = {}
    for event in sorted(recording.events, key=lambda event: (event.start, event.source)):
        outer = open_events.get(event.thread)
        if outer is not None and event.start <= outer.end and event.source > outer.source:
            _complete(outer, event)
        elif outer is None or not _is_nested(event, outer):
            outermost.append(event)
            if event.source is not Source.ANNOTATION:
                open_events[event.thread] = event
    events = _attach_annotations([event for event in outermost if event.kind])
    return [_call(number, event, recording) for number, event in enumerate(events, 1)]


def dtype_named(recorded: str | None) -> tuple[str, bool]:
    """The dtype to replay a call with, and whether that is the recorded one."""
    name = (recorded or "").lower().replace("c10::", "").replace(" ", "")
    name = _CPP_DTYPES.get(name, DTYPE_ALIASES.get(name, name))
    if name in DTYPES:
        return name, True
    found = (dtype for pattern, dtype in _SUBSTITUTES.items() if re.match(pattern, name))
    return next(found, "float32"), False


def _is_nested(event: Event, outer: Event) -> bool:
    """A backend may make one call out of others, as NCCL does an uneven all_gather."""
    return event.start < outer.end and event.end <= outer.end and outer.kind is not None


def _family(kind: str | None) -> str:
    return (kind or "").removesuffix("_base")


def _complete(outer: Event, inner: Event) -> None:
    """Copies what only `inner` tells."""
    if inner.kind is None or _family(outer.kind or inner.kind) != _family(inner.kind):
        return
    for field in fields(Event):
        if getattr(outer, field.name) is None:
            setattr(outer, field.name, getattr(inner, field.name))


def _attach_annotations(events: Sequence[Event]) -> list[Event]:
    """Gloo annotates a call later, on a thread of its own. Only that tells the call's dtype.

    In a version that had no operator for a kind of call, the annotation is all that there is.
    """

    def annotated_as(event: Event) -> str:
        return "all_reduce" if _family(event.kind) == "reduce_scatter" else _family(event.kind)

    known = {annotated_as(event) for event in events if event.source is not Source.ANNOTATION}
    calls, later = [], defaultdict[str, deque[Event]](deque)
    for event in events:
        if event.source is Source.ANNOTATION and annotated_as(event) in known:
            later[annotated_as(event)].append(event)
        else:
            calls.append(event)
    for call in calls:
        annotations = later[annotated_as(call)]
        while annotations and annotations[0].start < call.start:
            annotations.popleft()
        sizes = {call.inputs, call.outputs} - {None}
        for annotation in islice(annotations, _MAX_REORDERING):
            # That of a scatter has the root's inputs, which the operator does not show.
            if not sizes or annotation.inputs in sizes or call.kind == "scatter":
                annotations.remove(annotation)
                call.dtype = call.dtype or annotation.dtype
                if not sizes and call.kind != "reduce_scatter":
                    call.inputs = annotation.inputs
                break
    return calls


@lru_cache(maxsize=1024)
def _sorted(members: Sequence[int]) -> tuple[int, ...]:
    """Cached, so that the calls of a large group share one list of its ranks."""
    return tuple(sorted(set(members)))


def _call(number: int, event: Event, recording: Recording) -> RecordedCall:
    kind, inputs, outputs = event.kind or "", event.inputs, event.outputs
    match _family(kind):
        case "barrier":
            whole, part = None, None
        case "all_gather":
            whole, part = outputs, inputs
        case "reduce_scatter":
            whole, part = inputs, outputs
        # Only the root has the whole.
        case "gather":
            whole, part = None, inputs
        case "scatter":
            whole, part = None, outputs
        case _:
            whole, part = outputs if inputs is None else inputs, None
    members = recording.groups.get(event.group_name or "", event.members)
    size = event.group_size or len(event.sends or event.receives or ()) or None
    if size is None and whole and part and whole % part == 0 and kind.endswith("_base"):
        size = whole // part
    if members is None:
        return RecordedCall(kind, number, event, whole, part, size, None)
    return RecordedCall(kind, number, event, whole, part, len(members), _sorted(members))
