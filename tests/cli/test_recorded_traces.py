"""The reader of recorded traces, on files that are written here as other versions and NCCL do."""

import copy
import json
import os
import threading
import tracemalloc
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucc_rs._cli.bench.recorded import events, stream
from ucc_rs._cli.bench.schedule import make_schedule
from ucc_rs._cli.bench.sweep import Case
from ucc_rs._cli.bench.trace import Call
from ucc_rs._cli.bench.trace_files import find_files
from ucc_rs._cli.bench.trace_reader import read_trace
from ucc_rs._cli.errors import CommandError

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def event(name, start, length=9, thread=1, category="cpu_op", **arguments):
    fields = {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length}
    return {**fields, "pid": 1, "tid": thread, "args": arguments}


def tensor(elements, dtype="float"):
    return {"Input Dims": [[elements]], "Input type": [dtype]}


def record(start, name, given, taken=None, ranks=(0, 1), length=9, **more):
    sizes = {"In msg nelems": given, "Out msg nelems": given if taken is None else taken}
    group = {"Process Group Ranks": str(list(ranks)), "Group size": len(ranks)}
    fields = {"Collective name": name, "dtype": "Float", **sizes, **group, **more}
    return event("record_param_comms", start, length, **fields)


def write(*ranks, groups=()):
    folder = Path(f"job{len(list(Path().iterdir()))}")
    folder.mkdir()
    for rank, own in enumerate(ranks):
        configs = [{"pg_name": str(each), "ranks": each} for each in groups if rank in each]
        about = {"rank": rank, "world_size": len(ranks), "pg_config": configs}
        (folder / f"{rank}.json").write_text(
            json.dumps({"traceEvents": own, "distributedInfo": about})
        )
    return folder


def calls(trace, rank=0):
    return [action for action in trace.actions[rank] if isinstance(action, Call)]


def cases(trace, rank=0):
    return [call.case for call in calls(trace, rank)]


def test_what_nccl_does_inside_a_call_and_on_the_gpu_is_no_call():
    own = [
        event("c10d::barrier", 0, 50),
        record(1, "barrier", 0),
        record(12, "allreduce", 1),
        event("nccl:all_reduce", 13, 1, **tensor(1)),
        record(60, "wait", 0),
        record(70, "allreduce_coalesced", 40, length=20),
        event("nccl:allreduce_coalesced", 71, 1),
        event("nccl:all_reduce", 99, thread=7, category="gpu_user_annotation"),
        record(100, "all_gather", 3, 6, length=40),
        record(110, "_broadcast_oop", 3),
        event("nccl:_broadcast_oop", 111, 1, **tensor(3)),
    ]
    assert cases(read_trace(write(own, own), None)) == [
        Case("barrier", "uint8", 0),
        Case("all_reduce", "float32", 40),
        Case("all_gather", "float32", 6),
    ]


def test_annotations_alone_are_enough_and_what_they_lack_is_said():
    own = [
        event("nccl:broadcast", 0, **tensor(5, "long int")),
        event("record_param_comms", 10),
        event("nccl:_all_gather_base", 11, 1, **tensor(4, "c10::Float8_e4m3fn")),
        event("nccl:all_to_all", 20, **tensor(6)),
        event("nccl:all_reduce", 30),
    ]
    trace = read_trace(write(own, own), None)
    assert cases(trace) == [
        Case("broadcast", "int64", 5),
        Case("all_gather_base", "uint8", 8),
        Case("all_to_all_single", "float32", 6),
    ]
    said = " ".join(trace.notes)
    for words in ("no size", "no group", "no root", "no split sizes", "unusual dtype"):
        assert words in said


def test_a_list_of_ranks_that_pytorch_has_shortened_comes_from_its_stride():
    def own(rank):
        stride = {"Global rank start": rank % 2, "Global rank stride": 2}
        return [record(0, "allreduce", 8, **{"Process Group Ranks": "[0, ...]"}, **stride)]

    trace = read_trace(write(*map(own, range(4))), None)
    assert [calls(trace, rank)[0].group.members for rank in (0, 3)] == [(0, 2), (1, 3)]


def test_one_ranks_groups_are_repeated_over_the_job():
    own = [record(0, "allreduce", 1, ranks=(0, 1)), record(10, "allreduce", 2, ranks=(0, 2))]
    trace = read_trace(write(own, [], [], []) / "0.json", 4)
    assert [call.group.members for call in calls(trace, 3)] == [(2, 3), (1, 3)]


def test_a_call_that_fits_several_groups_takes_the_largest_and_says_so():
    own = [event("gloo:all_reduce", 0, **tensor(8))]
    trace = read_trace(write(*[own] * 4, groups=[[0, 1, 2, 3], [0, 1], [2, 3]]), None)
    assert calls(trace)[0].group.members == (0, 1, 2, 3)
    assert trace.notes[1].startswith("1 call with no group")


def test_calls_beyond_another_ranks_window_are_left_out_but_not_most_of_them():
    own = [record(10 * size, "allreduce", size) for size in range(1, 5)]
    trace = read_trace(write(own, own[1:]), None)
    assert [case.elements for case in cases(trace)] == [2, 3, 4]
    assert trace.notes[1].startswith("1 call left out, with no match")
    with pytest.raises(CommandError, match="from the same steps of one job"):
        read_trace(write(own[:2], own[2:]), None)


GROUPS = [(0, 1, 2, 3), (0, 1), (2, 3), (0, 2), (1, 3)]
OPERATIONS = st.tuples(st.sampled_from(GROUPS), st.booleans(), st.integers(1, 3))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(OPERATIONS, min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_calls_that_were_posted_in_any_order_are_all_replayed_without_deadlock(program, random):
    posted = [[] for _ in range(4)]
    for members, is_message, size in program:
        parts = [("send", members[0], 1), ("recv", members[1], 0)]
        for name, rank, peer in parts if is_message else [("allreduce", r, 0) for r in members]:
            posted[rank].append((name, size, members, peer))
    for own in posted:
        random.shuffle(own)
    files = [
        [
            record(10 * n, name, size, ranks=of, Rank=peer)
            for n, (name, size, of, peer) in enumerate(own)
        ]
        for own in posted
    ]
    trace = read_trace(write(*files), None)
    make_schedule(trace, blocking=True)
    for rank, own in enumerate(posted):
        found = calls(trace, rank)
        found = [
            (c.case.collective.replace("_", ""), c.case.elements, c.group.members) for c in found
        ]
        assert Counter(found) == Counter(each[:3] for each in own)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 9), min_size=3, max_size=3), min_size=3, max_size=3))
def test_assumed_splits_keep_what_each_rank_sends_and_receives(matrix):
    totals = [(sum(row), sum(each[rank] for each in matrix)) for rank, row in enumerate(matrix)]
    folder = write(*([record(0, "all_to_allv", *pair, ranks=range(3))] for pair in totals))
    trace = read_trace(folder, None)
    make_schedule(trace, blocking=True)
    for rank, pair in enumerate(totals):
        [case] = cases(trace, rank)
        even = [case.elements]
        assert (sum(case.sends or even), sum(case.receives or even)) == pair


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(st.lists(VALUES), VALUES, st.integers(1, 9), st.sampled_from(["utf-8-sig", "utf-16"]))
def test_a_file_reads_the_same_in_chunks_of_any_size(items, other, chunk, encoding):
    Path("a.json").write_text(json.dumps({"list": items, "other": other}, indent=1), encoding)
    with (
        mock.patch.multiple(stream, _CHUNK=chunk, _LOOKAHEAD=64),
        find_files(Path("a.json")) as found,
    ):
        members = list(stream.read_members(found[0][0], "list"))
    assert members == [*(("list", item) for item in items), ("other", other)]


def old_node(number, name, inputs, types):
    return {"id": number, "name": name, "tid": 1, "inputs": inputs, "input_types": types}


FLOATS = [1, 1, 0, 12, 4, "cuda:0"]
SCHEMA_1_0_1 = {
    "schema": "1.0.1",
    "nodes": [
        old_node(3, "nccl:all_to_all", [FLOATS], ["Tensor(float)"]),
        old_node(
            2,
            "record_param_comms",
            [FLOATS, 7, 9459, 0, "all_to_allv", [1, 2], [1, 1]],
            ["Tensor(float)", "Int", "Int", "Int", "String", "GenericList[]", "GenericList[]"],
        ),
        old_node(
            4, "c10d::allreduce_", [[FLOATS], "<Object>"], ["GenericList[Tensor(int)]", "Object"]
        ),
    ],
}
PROFILER = {
    "distributedInfo": {
        "rank": 0,
        "world_size": 2,
        "pg_config": [{"pg_name": "0", "ranks": [0, 1]}],
    },
    "traceEvents": [
        record(0, "all_to_allv", 4, **{"In split size": "[1, 3]"}),
        record(10, "broadcast", 4, Rank=1, **{"Global rank start": 0, "Global rank stride": 1}),
        event("c10d::send", 20, **tensor(4), **{"Concrete Inputs": ["", "", "1"]}),
    ],
}


def test_the_oldest_execution_trace_gives_splits_in_rows():
    for rank in range(2):
        Path(f"et_{rank}.json").write_text(json.dumps(SCHEMA_1_0_1))
    assert cases(read_trace(Path(), None)) == [
        Case("all_to_allv", "float32", 12, sends=(4, 8), receives=(4, 4)),
        Case("all_reduce", "int32", 12),
    ]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from([SCHEMA_1_0_1, PROFILER]), st.booleans(), VALUES, st.data())
def test_a_damaged_trace_is_read_or_refused_in_one_line(whole, is_alone, value, data):
    holder = damaged = copy.deepcopy(whole)
    while True:
        key = data.draw(
            st.sampled_from(list(holder if type(holder) is dict else range(len(holder))))
        )
        if type(holder[key]) not in (dict, list) or not holder[key]:
            break
        holder = holder[key]
    holder[key] = value
    Path("0.json").write_text(json.dumps(damaged))
    Path("1.json").write_text(json.dumps(whole).replace('"rank": 0', '"rank": 1'))
    try:
        schedule = make_schedule(read_trace(Path("0.json" if is_alone else "."), 2), blocking=True)
    except CommandError as error:
        assert str(error).isprintable()
    else:
        assert len(schedule.programs) == 2


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"\x12\x0a\x050.0.4\x12\x09", "Chakra's protobuf. Name the execution traces"),
        (b"\x5e\x12\x10\x0a\x06schema", "Chakra's protobuf"),
        (b"PK\x03\x04", "Unpack it"),
        (b"SQLite format 3\0", "Record the step with torch.profiler"),
        (b"\x80\x04}", "Flight Recorder"),
        (b'{"traceEvents": []}', "has no call of torch.distributed"),
        (b'{"traceEvents": [{} {}], "padding": "0123456789"}', "damaged at character 20"),
        (b'{"traceEvents": [7]}', "item 1 of traceEvents is not as PyTorch writes it"),
    ],
)
def test_a_file_that_cannot_be_replayed_is_named_with_the_cure(data, named):
    Path("rank.0.et").write_bytes(data)
    for path in ("rank.0.et", "."):
        with pytest.raises(CommandError, match=named):
            read_trace(Path(path), None)


def test_a_pipe_is_read_like_a_file():
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=[json.dumps(PROFILER)]).start()
    assert cases(read_trace(Path("pipe"), None))[1] == Case("broadcast", "float32", 4, root=1)


def test_memory_does_not_grow_with_the_file():
    other = json.dumps(event("aten::mm", 0, stack="frame;" * 1000)) + ","
    last = json.dumps(record(1, "allreduce", 8))
    Path("a.json").write_text(f'{{"traceEvents": [{other * 10_000}{last}]}}')
    tracemalloc.start()
    try:
        assert cases(read_trace(Path("a.json"), None)) == [Case("all_reduce", "float32", 8)]
        assert tracemalloc.get_traced_memory()[1] < Path("a.json").stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_what_would_not_fit_in_memory_is_refused(monkeypatch):
    monkeypatch.setattr(events, "_MAX_EVENTS", 2)
    with pytest.raises(CommandError, match="Record fewer steps"):
        read_trace(write(PROFILER["traceEvents"]), None)
    for start, named in [("[", "may have 128 MiB"), ('{"traceEvents": ["', "over 32 MiB")]:
        Path("huge.json").write_text(start)
        os.truncate("huge.json", 1 << 30)
        with pytest.raises(CommandError, match=named):
            read_trace(Path("huge.json"), None)
