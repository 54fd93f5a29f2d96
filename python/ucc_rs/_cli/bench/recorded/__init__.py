"""Reads the traces that PyTorch records: torch.profiler's, and execution traces.

A file gives events (`profiler`, `execution`), a rank's events give its calls (`calls`), the ranks'
calls pair up (`matching`), and each such operation gives the cases to replay (`cases`).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...counts import counted
from ...errors import CommandError, first_line
from ...launcher import DEFAULT_RANKS
from ..trace import Action, Call, Group, Trace, Wait
from ..trace_files import Format, TraceFile, printable
from . import execution, profiler
from .calls import RecordedCall, list_calls
from .cases import make_cases
from .events import Recording
from .matching import Operation, match_calls, order, tile
from .ranks import check_count, number_ranks
from .stream import read_members

_SHAPES = "Record with record_shapes=True"
# Each follows a count of calls, over all groups.
_ASSUMPTIONS = {
    "sizes": f"left out, with no size. {_SHAPES}.",
    "unmatched": "left out, with no match in the other ranks' files.",
    "messages": "left out: sends and receives need every rank's file.",
    "group": "with no group, which Gloo and old versions do not record. Assumed: the largest group "
    "whose ranks all make such a call. Record with UCC_RS_REPLACE_GLOO=1 to have the groups.",
    "world": "with no group. Assumed: all ranks.",
    "peer": "with no group or peer. Assumed: the first rank that receives such a message.",
    "root": "with no root. Assumed: the group's first rank.",
    "splits": "with no split sizes. Assumed: each rank divides its input in proportion to the "
    "ranks' outputs, or else evenly.",
    "parts": "with unequal parts. Assumed: equal parts of the same total.",
    "dtype": "with an unknown or unusual dtype. Assumed: a type of its size, or else float32.",
    "coalesced": "on several tensors at once. Assumed: one tensor of their total size.",
    "order": "moved ahead, as the ranks had posted them in different orders.",
}


class _File(NamedTuple):
    path: Path
    recording: Recording
    calls: Sequence[RecordedCall]
    # How many more it has, with no size.
    left_out: int


def read_recorded(path: Path, found: Sequence[TraceFile], ranks: int | None) -> Trace:
    """A single file stands for each of `ranks` ranks."""
    files, notes = _first_cycle([_read_file(file) for file in found]), []
    if len(files) < len(found):
        notes.append(f"Each rank has {len(found) // len(files)} files. Read: its first by name.")
    assumed = Counter(sizes=sum(file.left_out for file in files))
    recordings = [file.recording for file in files]
    sizes = [each.world_size for each in recordings] + [
        c.group_size for f in files for c in f.calls
    ]
    recorded = max(filter(None, sizes), default=0)
    if len(files) == 1:
        ranks = ranks or DEFAULT_RANKS
        operations = _stand_for_all(recordings[0], files[0].calls, recorded, ranks, assumed)
        names = [recordings[0].name] * ranks
        notes.append(
            f"One file, from a job of {recorded or 'unknown size'}. Assumed: {ranks} ranks (--np) "
            "make the same calls, with the same larger buffer."
        )
    else:
        numbers = number_ranks(recordings, [file.path for file in files], recorded)
        check_count(len(files), ranks)
        by_rank = [files[numbers.index(rank)] for rank in range(len(files))]
        names = [file.recording.name for file in by_rank]
        operations = _match(path, recordings, [file.calls for file in by_rank], assumed)

    if not operations:
        raise CommandError(
            f"--replay: {printable(path)} has no call of torch.distributed to replay. Record a "
            "step that makes some, with ProfilerActivity.CPU among the profiler's activities."
        )
    groups, actions = _list_actions(operations, names, assumed)
    notes += [
        f"{counted(assumed[key], 'call')} {text}"
        for key, text in _ASSUMPTIONS.items()
        if assumed[key]
    ]
    read = f"Read {found[0].format.value} in {printable(path)}. Their compute is not replayed."
    return Trace(path, groups, actions, [file.path for file in found], [read, *notes])


def _first_cycle(files: list[_File]) -> list[_File]:
    """A profiler with a schedule writes a file for each cycle, and names it by the time."""
    per_rank = Counter(file.recording.rank for file in files)
    if None in per_rank or len(set(per_rank.values())) > 1:
        return files
    latest_first = sorted(files, key=lambda file: file.path, reverse=True)
    return list({file.recording.rank: file for file in latest_first}.values())


def _read_file(file: TraceFile) -> _File:
    recording = Recording(str(file))
    if file.format is Format.PROFILER:
        listed, read_member = profiler.LIST, profiler.read_member
    else:
        listed, read_member = execution.LIST, execution.NodeReader().read_member
    number = 0
    for key, value in read_members(file, listed):
        number += key == listed
        try:
            read_member(recording, key, value)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            where = f"item {number} of {listed}" if key == listed else key
            raise CommandError(
                f"{file}: {where} is not as PyTorch writes it ({first_line(error)!r:.80})"
            ) from error
    every = list_calls(recording)
    recording.events = []
    calls = [call for call in every if call.has_size]
    if len(calls) < len(every) and all(call.kind == "barrier" for call in calls):
        raise CommandError(f"{file} does not have the sizes of its calls. {_SHAPES}.")
    return _File(file.path, recording, calls, len(every) - len(calls))


def _match(
    path: Path,
    recordings: Sequence[Recording],
    calls: Sequence[Sequence[RecordedCall]],
    assumed: Counter[str],
) -> list[Operation]:
    listed = (tuple(sorted(set(ranks))) for each in recordings for ranks in each.groups.values())
    groups = dict.fromkeys([tuple(range(len(calls))), *listed])
    operations = match_calls(calls, [each for each in groups if each[-1] < len(calls)], assumed)
    total, matched = sum(map(len, calls)), sum(len(each.calls) for each in operations)
    if 2 * matched < total:
        raise CommandError(
            f"--replay: only {matched} of the {total} calls in {printable(path)} have a match on "
            "the other ranks. Take every rank's file from the same steps of one job."
        )
    assumed["unmatched"] += total - matched
    if not any(each.lists_groups for each in recordings):
        assumed["world"] += sum(_lacks_group(*each.calls.values()) for each in operations)
    return order(operations, len(calls), assumed)


def _stand_for_all(
    recording: Recording,
    calls: Sequence[RecordedCall],
    recorded: int,
    ranks: int,
    assumed: Counter[str],
) -> list[Operation]:
    """Each of one rank's collectives, on every group that is shaped like its own."""
    sizes = {len(members) for members in recording.groups.values()}
    has_one_group = recording.lists_groups and sizes <= {recorded}
    operations = []
    for call in calls:
        if call.kind in ("send", "recv"):
            assumed["messages"] += 1
            continue
        assumed["world"] += _lacks_group(call) and not has_one_group
        size = ranks if call.group_size in (None, recorded) else call.group_size or ranks
        members = call.members or ()
        stride = members[1] - members[0] if members[1:] and size < ranks else 1
        # Who sends how much to whom is known for this rank alone.
        sends = () if call.event.sends == () else None
        root = call.event.root and call.event.root % size
        whole = call.whole or (call.part or 0) * (call.group_size or recorded or size)
        event = replace(call.event, sends=sends, outputs=None, root=root)
        same = replace(call, whole=whole, event=event)
        for group in dict.fromkeys(tile(rank, size, stride, ranks) for rank in range(ranks)):
            operations.append(Operation(group, dict.fromkeys(group, same)))
    return operations


def _list_actions(
    operations: Sequence[Operation], names: Sequence[str], assumed: Counter[str]
) -> tuple[list[Group], list[list[Action]]]:
    everyone = tuple(range(len(names)))
    groups = {everyone: Group(None, everyone)}
    actions: list[list[Action]] = [[] for _ in names]
    for request, operation in enumerate(operations):
        members = operation.members
        group = groups.setdefault(members, Group(str(members), members))
        for rank, case in make_cases(operation, assumed).items():
            call = operation.calls[rank]
            actions[rank].append(
                Call(f"{names[rank]}, call {call.number}", case, group, str(request))
            )
            if call.event.is_async is False:
                actions[rank].append(Wait(str(request), None))
    return list(groups.values()), actions


def _lacks_group(*parts: RecordedCall) -> bool:
    return all(part.group_size is None for part in parts)
