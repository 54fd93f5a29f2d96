"""`ucc-rs bench --replay`, and the traces that it takes and refuses."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.paths import EXAMPLES
from ucc_rs._cli.bench.schedule import Finish, Post, make_schedule
from ucc_rs._cli.bench.trace_reader import read_trace
from ucc_rs._cli.errors import CommandError

EXAMPLE = EXAMPLES / "trace.json"

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def call(name, given=8, taken=None, **fields):
    sizes = {"in_msg_size": given, "out_msg_size": given if taken is None else taken}
    return {"comms": name, **sizes, "dtype": "Float", **fields}


def message(name, source, destination, elements=8, use_batch=False):
    return call(name, elements, src_rank=source, dst_rank=destination, use_batch=use_batch)


def write(*traces):
    """One trace becomes a file for all ranks, and several a folder."""
    if len(traces) == 1:
        Path("trace.json").write_text(json.dumps(traces[0]))
        return Path("trace.json")
    Path("traces").mkdir(exist_ok=True)
    for rank, trace in enumerate(traces):
        Path(f"traces/{rank}.json").write_text(json.dumps(trace))
    return Path("traces")


def counts(result):
    return {name.removeprefix("REPLAY-"): row[:2] for name, [row] in result.rows().items()}


def test_the_example_replays_on_both_backends(command):
    found = counts(command(f"bench --replay {EXAMPLE} --n 2 --w 1 --json a.json --plot a.svg"))
    for backend in ("ucc_rs", "gloo"):
        assert found[f"all_to_allv-{backend}"] == [2, 2 * 65536 * 4]
        assert found[f"all_reduce-{backend}"] == [1, 1048576 * 4]
        assert found[f"gemm-{backend}"] == [3, 0]
    saved = json.loads(Path("a.json").read_text())
    assert (saved["mode"], saved["settings"]["trace"]) == ("replay", str(EXAMPLE))
    assert "all_to_allv" in Path("a.svg").read_text()


@pytest.mark.parametrize("blocking", [0, 1])
def test_each_rank_replays_its_own_file_with_groups_splits_and_messages(command, blocking):
    sent = [[0, 5, 700], [3, 1, 0], [9000, 2, 4]]

    def trace(rank):
        receives = [row[rank] for row in sent]
        after, before = (rank + 1) % 3, (rank - 1) % 3
        splits = {"in_split": sent[rank], "out_split": receives}
        return [
            {"comms": "init", "pg_id": 5, "global_ranks": [0, 2]},
            call("alltoall_base", sum(sent[rank]), sum(receives), **splits, req=1),
            call("broadcast", 50, root=2, pg_id=5, world_size=2, dtype="Long"),
            message("isend", rank, after, 100_000),
            message("irecv", before, rank, 100_000),
            {"comms": "wait", "req": 1},
            message("send", rank, before, use_batch=True),
            message("recv", after, rank, use_batch=True),
            {"comms": "batch_isend_irecv"},
            call("_allgather_base", 10, 30, dtype="BFloat16"),
            call("reduce_scatter", 30, 10),
            call("gather", 7, 21, root=1),
            call("scatter", 21, 7, root=1),
            call("allreduce", 0),
            {"comms": "barrier"},
        ]

    folder = write(*map(trace, range(3)))
    found = counts(command(f"bench --np 3 --backend ucc_rs --replay {folder} --z {blocking} --n 2"))
    assert found["all_to_allv"] == [1, 9006 * 4]
    assert found["broadcast"] == [1, 50 * 8]
    assert found["batch_isend_irecv"] == [1, 2 * 8 * 4]
    assert found["all_gather_base"] == [1, 30 * 2]
    assert found["gather"] == found["scatter"] == [1, 21 * 4]
    assert found["wait"] == [2 if blocking else 11, 0]


def test_a_call_that_does_nothing_fails_the_replay_and_is_named(command):
    patch = """
        import itertools
        real, calls = dist.all_to_all_single, itertools.count()
        def every_other(*arguments, **named):
            if next(calls) % 2 == 0:
                real(*arguments, **named)
        dist.all_to_all_single = every_other
    """
    # The second call finds the first one's result in its buffer.
    words = f"bench --backend gloo --z 1 --replay {write([call('all_to_allv', 64)] * 2)}"
    error = command(words, patch=patch, status=1).error()
    assert "trace.json, entry 2: all_to_allv on gloo gave a wrong result on rank" in error


def test_a_trace_that_does_not_fit_in_memory_is_refused(command):
    trace = write([call("all_reduce", 10**15)])
    assert "--replay is too large" in command(f"bench --replay {trace}", status=1).error()


def test_the_trace_is_not_overwritten(command):
    trace = write([call("all_reduce")])
    error = command(f"bench --replay {trace} --json {trace}", status=1).error()
    assert "--json would overwrite the file of --replay" in error


@pytest.mark.parametrize(
    ("traces", "named"),
    [
        ([{"nodes": []}], "a list of entries"),
        ([[]], "no call to replay"),
        ([[{"comms": "barrier"}, 7]], "entry 2: 7 is not an object"),
        ([[{"name": "x"}]], 'neither "comms" nor "compute"'),
        ([[call("all_reduse")]], '"comms" is "all_reduse"'),
        ([[call("all_reduce", dtype="Complex")]], '"dtype" is "Complex"'),
        ([[{"comms": "all_reduce", "dtype": "Int"}]], '"in_msg_size" is missing'),
        ([[call("all_reduce", -1)]], '"in_msg_size" needs a whole number from 0 up, not -1'),
        ([[call("all_reduce", 1.5)]], "not 1.5"),
        ([[call("all_reduce", float("nan"))]], "not NaN"),
        ([[call("all_reduce", True)]], "not true"),
        ([[call("all_reduce", inMsgSize=9)]], '"inMsgSize" is given twice'),
        ([[call("all_reduce", world_size=16)]], "Run 16 ranks"),
        ([[call("all_reduce", pg_id=3)]], "makes the group '3'"),
        ([[{"comms": "init", "pg_id": 1, "global_ranks": [0, 2]}]], "has rank 2"),
        ([[call("broadcast", root=2)]], '"root" is 2'),
        ([[call("all_gather_base", 8, 8)]], '"out_msg_size" must be 16'),
        ([[call("reduce_scatter", 8, 8)]], '"in_msg_size" must be 16'),
        ([[call("all_to_all", 7)]], "7 elements do not divide"),
        ([[call("all_to_allv", in_split=[1, 2])]], '"in_split" must have 2 counts'),
        ([[call("all_to_allv", in_split=[1, 7])]], "rank 0 sends 1 elements to rank 0"),
        ([[message("send", 0, 1)]], "rank 1 has no call to match it"),
        ([[message("send", 0, 0)]], "are the same"),
        ([[message("send", 0, 1), message("recv", 0, 1, 9)]], "a message of 9 float32"),
        ([[message("send", 0, 1, use_batch=True)]], 'no "batch_isend_irecv"'),
        ([[{"compute": "conv"}]], '"compute" is "conv"'),
        ([[{"compute": "gemm", "dtype": "float"}]], '"mm_dim" is missing'),
        ([[call("all_reduce", 8)], [call("all_reduce", 9)]], "1.json, entry 1: rank 1 has"),
        ([[], [], []], "Run 3 ranks"),
        (
            [[message("recv", 1 - rank, rank), message("send", rank, 1 - rank)] for rank in (0, 1)],
            "never end: rank 0 waits at traces/0.json, entry 1",
        ),
    ],
)
def test_a_bad_trace_gets_one_line_that_names_the_cause(traces, named):
    with pytest.raises(CommandError) as caught:
        make_schedule(read_trace(write(*traces), 2), blocking=True)
    [line] = str(caught.value).splitlines()
    assert named in line


@pytest.mark.parametrize("data", [b"", b'[{"comms": "barrier"},]', b"\x89PNG\xff", b"[" * 100_000])
def test_a_file_that_is_not_json_is_called_that(data):
    Path("trace.json").write_bytes(data)
    with pytest.raises(CommandError, match=r"trace\.json is not (JSON|in PARAM's basic format)"):
        read_trace(Path("trace.json"), 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_trace_is_read_as_other_tools_save_it(encoding):
    entry = '{"Comms": "AllReduce", "inMsgSize": 1e3, "outMsgSize": "1000", "dtype": "torch.half"'
    Path("trace.json").write_bytes(f'[\r\n{entry}, "markers": ["é"]}}]'.encode(encoding))
    [action] = read_trace(Path("trace.json"), 2).actions[1]
    assert (action.case.title, action.case.size) == ("all_reduce, float16", 2000)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), max_size=20), st.booleans())
def test_every_call_ends_once_and_none_in_flight_share_a_buffer(choices, blocking):
    entries = [
        call("all_reduce", 10 * n, req=n) if posts else {"comms": "wait", "req": n}
        for posts, n in [(True, 0), *choices]
    ]
    program = make_schedule(read_trace(write(entries), 2), blocking).programs[0]
    flying, most = {}, 0
    for step in program.steps:
        [each] = step.post.calls if isinstance(step, Finish) else step.calls
        if isinstance(step, Post):
            assert each.slot not in flying
            assert program.slots[each.slot] >= each.call.case.elements
            flying[each.slot] = each
            most = max(most, len(flying))
        if blocking or isinstance(step, Finish):
            assert flying.pop(each.slot) is each
    assert not flying and len(program.slots) == most


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)
KEYS = "comms compute dtype in_msg_size out_msg_size in_split root pg_id global_ranks req count "
KEYS += "src_rank dst_rank use_batch world_size mm_dim mm0_dim0 direction num_embs"


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 99), st.sampled_from(KEYS.split()), VALUES)
def test_a_damaged_trace_is_read_or_refused_in_one_line(index, key, value):
    entries = [*json.loads(EXAMPLE.read_text()), message("send", 0, 1), message("recv", 0, 1)]
    entries[index % len(entries)][key] = value
    try:
        programs = make_schedule(read_trace(write(entries), 2), blocking=False).programs
    except CommandError as error:
        assert str(error).isprintable() and "trace.json, entry" in str(error)
    else:
        assert all(program.steps for program in programs)
