"""Reads the execution trace that torch.profiler.ExecutionTraceObserver writes."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from .events import (
    Argument,
    Event,
    Recording,
    Source,
    count,
    counts,
    kind_of,
    read_arguments,
    source_of,
    strided,
)

LIST = "nodes"
_GROUPS = "## process_group:init ##"
_DTYPE = re.compile(r"Tensor\(([^()]*)\)")


class NodeReader:
    """A node's id is taken when its operator starts, and it is written when that ends.

    So the highest id so far says when it ended, on the same scale as its start.
    """

    def __init__(self) -> None:
        self._highest_id = 0

    def read_member(self, recording: Recording, key: str, value: Any) -> None:
        if key == LIST:
            self._read_node(recording, value)

    def _read_node(self, recording: Recording, node: Any) -> None:
        self._highest_id = max(self._highest_id, node["id"])
        if node["name"] == _GROUPS:
            recording.add_groups(json.loads(_inputs(node)[0].value))
        elif source := source_of(node["name"]):
            # Schema 1.0.2 moved these from the node into a list.
            fields = node | {each["name"]: each["value"] for each in node.get("attrs", ())}
            event = Event(
                source, node["name"], str(fields.get("tid")), node["id"], self._highest_id
            )
            if source is Source.RECORD:
                _read_record(event, _inputs(node), _arguments(node, "output"))
            else:
                read_arguments(event, _inputs(node))
            recording.add(event)


def _inputs(node: dict[str, Any]) -> list[Argument]:
    return _arguments(node, "input")


def _arguments(node: dict[str, Any], side: str) -> list[Argument]:
    listed = node.get(f"{side}s", [])
    if isinstance(listed, dict):
        values, types = listed["values"], listed["types"]
    else:
        values, types = listed, node.get(f"{side}_types", [])
    return [
        Argument(list(_sizes(value)), dtype[1])
        if (dtype := _DTYPE.search(type_))
        else Argument(value=value)
        for value, type_ in zip(values, types, strict=True)
    ]


def _sizes(tensors: Sequence[Any]) -> Iterator[int]:
    """A tensor is its id, its storage, its offset, its elements, their size and its device."""
    if tensors and not isinstance(tensors[0], list):
        yield count(tensors[3])
    else:
        for inner in tensors:
            yield from _sizes(inner)


def _read_record(event: Event, inputs: Sequence[Argument], outputs: Sequence[Argument]) -> None:
    """The group and the rank come before the call's name, and later schemas add to what follows."""
    values = [each.value for each in inputs]
    at = [isinstance(value, str) for value in values].index(True)
    event.name, event.kind, event.dtype = values[at], kind_of(values[at]), inputs[0].dtype
    if event.kind is None:
        return
    event.inputs, event.outputs = (
        sum(side[0].sizes) if side and side[0].sizes else None for side in (inputs, outputs)
    )
    group, event.root = values[at - 2], int(values[at - 1])
    event.group_name = str(group[0]) if isinstance(group, list) else None
    event.sends, event.receives = counts(values[at + 1]), counts(values[at + 2])
    match [value for value in values[at + 3 :] if not isinstance(value, bool)]:
        case [size]:
            event.group_size = count(size)
        case [start, stride, size, *_]:
            event.group_size, event.members = count(size), strided(start, stride, size)
