"""`ucc-rs bench --replay` on traces that PyTorch records here."""

import gzip
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ExecutionTraceObserver, ProfilerActivity, profile

from ucc_rs._cli.bench.sweep import Case
from ucc_rs._cli.bench.trace import Call
from ucc_rs._cli.bench.trace_reader import read_trace
from ucc_rs._cli.errors import CommandError

pytestmark = pytest.mark.usefixtures("in_tmp_path")

WORLD = (0, 1, 2)


def step(rank, pair):
    zeros = torch.zeros
    dist.all_reduce(zeros(5, 2, dtype=torch.float64))
    work = dist.broadcast(zeros(7, dtype=torch.int64), 2, async_op=True)
    if rank != 1:
        dist.broadcast(zeros(9, dtype=torch.bfloat16), 2, group=pair)
    work.wait()
    dist.all_gather([zeros(4, dtype=torch.uint8) for _ in WORLD], zeros(4, dtype=torch.uint8))
    dist.all_gather_into_tensor(zeros(18), zeros(6))
    dist.reduce_scatter_tensor(zeros(11), zeros(33))
    dist.reduce_scatter(zeros(12).int(), [zeros(12).int() for _ in WORLD])
    dist.all_to_all_single(zeros(3 * (rank + 1), 2), zeros(6, 2), [rank + 1] * 3, [1, 2, 3])
    dist.reduce(zeros(13), 1)
    dist.gather(zeros(14), [zeros(14) for _ in WORLD] if rank == 1 else None, 1)
    dist.scatter(zeros(15).half(), [zeros(15).half() for _ in WORLD] if rank == 1 else None, 1)
    if rank == 0:
        dist.send(zeros(16), 1)
        dist.recv(zeros(17))
    elif rank == 1:
        dist.recv(zeros(16), 0)
        dist.send(zeros(17), 0)
    dist.barrier()


# Rank 0's part in that.
STEP = [
    (Case("all_reduce", "float64", 10), WORLD),
    (Case("broadcast", "int64", 7, root=2), WORLD),
    (Case("broadcast", "bfloat16", 9, root=1), (0, 2)),
    (Case("all_gather", "uint8", 12), WORLD),
    (Case("all_gather_base", "float32", 18), WORLD),
    (Case("reduce_scatter_base", "float32", 33), WORLD),
    (Case("reduce_scatter", "int32", 36), WORLD),
    (Case("all_to_allv", "float32", 12, sends=(2, 4, 6), receives=(2, 2, 2)), WORLD),
    (Case("reduce", "float32", 13, root=1), WORLD),
    (Case("gather", "float32", 42, root=1), WORLD),
    (Case("scatter", "float16", 45, root=1), WORLD),
    (Case("send", "float32", 16, root=1), WORLD),
    (Case("recv", "float32", 17, root=1), WORLD),
    (Case("barrier", "uint8", 0), WORLD),
]


def record(fresh, backend, *, shapes=True):
    """Leaves each rank's two traces of `step` in the folders `profiler` and `execution`."""
    folder = Path.cwd()

    def run(rank, size):
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        pair = dist.new_group([0, 2])
        observer = ExecutionTraceObserver()
        observer.register_callback(str(folder / f"execution/job7_rank{rank}.json"))
        with profile(
            activities=[ProfilerActivity.CPU],
            record_shapes=shapes,
            execution_trace_observer=observer,
        ) as profiler:
            step(rank, pair)
        observer.unregister_callback()
        # Its name does not tell the rank.
        profiler.export_chrome_trace(str(folder / f"profiler/{'cab'[rank]}.pt.trace.json.gz"))
        dist.barrier()

    Path("profiler").mkdir()
    Path("execution").mkdir()
    fresh(3, join=False, GLOO_SOCKET_IFNAME="lo").run(run)


def calls(trace, rank=0):
    own = (action for action in trace.actions[rank] if isinstance(action, Call))
    return [(call.case, tuple(call.group.members)) for call in own]


@pytest.mark.parametrize("backend", ["gloo", "ucc_rs"])
def test_both_traces_of_a_step_give_its_calls_and_replay_on_two_backends(fresh, command, backend):
    record(fresh, backend)
    for folder in ("profiler", "execution"):
        trace = read_trace(Path(folder), None)
        assert calls(trace) == STEP
        assumed = [note.partition(",")[0] for note in trace.notes[1:]]
        assert all(each.endswith("with no group") for each in assumed)
        assert bool(assumed) == (backend == "gloo")

    result = command("bench --replay profiler --n 2 --w 1 --json a.json --plot a.svg")
    assert result.stdout.startswith("Ranks: 3")
    saved = json.loads(Path("a.json").read_text())
    ours, gloo = (row for row in saved["calls"] if row["dtype"] == "bfloat16")
    assert (ours["collective"], ours["ranks"], ours["bytes"], ours["calls"]) == (
        "broadcast",
        2,
        18,
        1,
    )
    assert (ours["backend"], gloo["backend"]) == ("ucc_rs", "gloo")
    [line] = [line.split() for line in result.stdout.splitlines() if "bfloat16" in line]
    assert line[-1] == f"{gloo['us'] / ours['us']:.2f}x"
    assert "broadcast 18 B bfloat16, 2 ranks" in Path("a.svg").read_text()
    command("bench --replay execution --backend ucc_rs --z 0 --n 1 --w 0")


def test_with_no_shapes_our_own_events_still_tell_every_call(fresh):
    record(fresh, "ucc_rs", shapes=False)
    assert calls(read_trace(Path("profiler"), None)) == STEP


def test_with_no_shapes_gloos_trace_is_refused_with_the_cure(fresh):
    record(fresh, "gloo", shapes=False)
    with pytest.raises(CommandError, match="record_shapes=True"):
        read_trace(Path("profiler"), None)


def test_files_are_taken_as_users_have_them_or_refused_with_the_cure(fresh, command):
    def refusal(path, ranks=None):
        with pytest.raises(CommandError) as caught:
            read_trace(Path(path), ranks)
        return str(caught.value)

    record(fresh, "ucc_rs")
    Path("execution/results.json").write_text("{}")
    with tarfile.open("step.tgz", "w:gz") as archive:
        archive.add("execution")
    assert calls(read_trace(Path("step.tgz"), 3)) == STEP
    error = command("bench --replay profiler --json profiler/a.pt.trace.json.gz", status=1).error()
    assert "would overwrite" in error
    assert "Run 3 ranks, or name one rank's file" in refusal("profiler", 2)

    alone = read_trace(Path("execution/job7_rank1.json"), 6)
    assert calls(alone, 5)[0] == (STEP[0][0], tuple(range(6)))
    assert (Case("gather", "float32", 42, root=1), tuple(range(6))) in calls(alone)
    assert "from a job of 3. Assumed: 6 ranks" in alone.notes[1]
    assert "2 calls left out: sends and receives" in alone.notes[2]

    shutil.copy("profiler/a.pt.trace.json.gz", "profiler/again.json.gz")
    assert "are both rank 1's" in refusal("profiler")
    for name in "bc":
        shutil.copy(f"profiler/{name}.pt.trace.json.gz", f"profiler/{name}_later.json.gz")
    cycles = read_trace(Path("profiler"), None)
    assert calls(cycles) == STEP and "Each rank has 2 files" in cycles.notes[1]
    Path("execution/job7_rank1.json").unlink()
    assert "had 3 ranks, and 2 have a file. Add the rest, such as rank 1's" in refusal("execution")
    Path("execution/job7_rank2.json").rename("execution/last.json")
    assert "Put the rank in each file's name" in refusal("execution")
    whole = Path("execution/last.json").read_bytes()
    Path("cut.json").write_bytes(whole[: len(whole) // 2])
    assert "cut.json is truncated" in refusal("cut.json")
    Path("cut.json.gz").write_bytes(gzip.compress(whole)[:-100])
    assert "cut.json.gz cannot be unpacked" in refusal("cut.json.gz")
