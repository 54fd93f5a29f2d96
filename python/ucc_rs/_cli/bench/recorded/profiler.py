"""Reads the Chrome trace that torch.profiler writes."""

import json
import math
from itertools import zip_longest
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

LIST = "traceEvents"
# These repeat an annotation on a GPU's timeline.
_DEVICE_CATEGORIES = ("gpu_user_annotation", "kernel")
_NOT_DTYPES = ("", "Scalar", "ScalarList", "TensorList", "GenericList")


def read_member(recording: Recording, key: str, value: Any) -> None:
    if key == "distributedInfo":
        recording.rank, recording.world_size = _count(value, "rank"), _count(value, "world_size")
        recording.add_groups(value.get("pg_config", ()))
    elif key == LIST and (source := source_of(value.get("name"))):
        if value.get("ph") != "X" or value.get("cat") in _DEVICE_CATEGORIES:
            return
        start, fields = float(value["ts"]), value.get("args", {})
        thread = str(value.get("pid")), str(value.get("tid"))
        event = Event(source, value["name"], thread, start, start + float(value["dur"]))
        if source is Source.RECORD:
            _read_record(event, fields)
        else:
            read_arguments(event, _arguments(fields))
        recording.add(event)


def _arguments(fields: dict[str, Any]) -> list[Argument]:
    shapes = fields.get("Input Dims", fields.get("Input dims", ()))
    columns = zip_longest(shapes, fields.get("Input type", ()), fields.get("Concrete Inputs", ()))
    return [_argument(*column) for column in columns]


def _argument(shape: Any, type_: str | None, text: str | None) -> Argument:
    if type_ == "TensorList":
        return Argument([_elements(each) for each in shape or ()] or None)
    if type_ and type_ not in _NOT_DTYPES:
        return Argument([_elements(shape)], type_)
    if not text or "..." in text:
        return Argument()
    return Argument(value=json.loads(text.lower()))


def _elements(shape: Any) -> int:
    return count(math.prod(map(count, shape)))


def _read_record(event: Event, fields: dict[str, Any]) -> None:
    # Before PyTorch 2.2 it holds nothing that the annotation inside it lacks.
    if "Collective name" not in fields:
        return
    event.name = fields["Collective name"]
    event.kind, event.dtype = kind_of(event.name), str(fields.get("dtype", "")) or None
    event.inputs, event.outputs = _count(fields, "In msg nelems"), _count(fields, "Out msg nelems")
    event.sends, event.receives = (counts(fields.get(f"{x} split size")) for x in ("In", "Out"))
    event.root = None if fields.get("Rank") is None else int(fields["Rank"])
    event.is_async = fields.get("Is asynchronized op")
    event.group_name = str(fields.get("Process Group Name", "")) or None
    event.group_size = size = _count(fields, "Group size")
    event.members = counts(fields.get("Process Group Ranks")) or strided(
        fields.get("Global rank start"), fields.get("Global rank stride"), size
    )


def _count(fields: dict[str, Any], key: str) -> int | None:
    return None if fields.get(key) is None else count(fields[key])
