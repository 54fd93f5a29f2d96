"""After a rank is lost, the others go on."""

import os
import re
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import SHRINK_ABORT, SHRINK_DEFAULT, shrink_group
from torch.nn.parallel import DistributedDataParallel

import ucc_rs
from harness import training
from harness.calls import Case, check, check_usable, gathered
from harness.commands import free_port
from harness.errors import blames, raises_naming
from harness.operations import OPERATIONS
from harness.paths import EXAMPLES
from harness.process import everywhere, stop
from harness.rank import join_world, meet, open_store, reach, wait_for
from harness.versions import HAS_RECONFIGURE


def lose(victim, rank, group=None, named=None):
    """Rank `victim` dies, and the others find out."""
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with blames(victim if named is None else named, world_rank=victim):
        dist.all_reduce(torch.ones(100_000), group=group)


@everywhere(4)
@pytest.mark.parametrize(("victim", "flags"), [(0, SHRINK_ABORT), (3, SHRINK_DEFAULT)])
def test_survivors_shrink_the_world_and_use_every_operation(fresh, placement, victim, flags):
    def body(rank, size):
        check(Case("all_reduce", shape=(100_000,)))
        meet("started")
        lose(victim, rank)
        shrink_group([victim], shrink_flags=flags)
        survivors = [other for other in range(size) if other != victim]
        assert gathered(rank) == survivors
        assert dist.get_rank() == survivors.index(rank)
        for operation in OPERATIONS:
            check(Case(operation, root=1))
        check(Case("all_reduce", shape=(100_000,)))
        dist.barrier()
        dist.destroy_process_group()

    fresh(placement).run(body, dying=[victim])


def test_a_shrunk_world_names_ranks_by_their_new_numbers_and_shrinks_again(fresh):
    def body(rank, size):
        lose(0, rank)
        shrink_group([0])
        dist.barrier()
        lose(2, rank, named=1)
        shrink_group([1])
        assert gathered(rank) == [1, 3]
        check_usable(dist.new_group())

    fresh(4).run(body, dying=[0, 2])


@everywhere(2)
def test_a_last_survivor_goes_on_alone(fresh, placement):
    def body(rank, size):
        meet("started")
        lose(0, rank)
        shrink_group([0])
        assert gathered(rank) == [1]

    fresh(placement).run(body, dying=[0])


def test_ddp_trains_on_a_shrunk_world(fresh):
    def body(rank, size):
        lose(2, rank)
        shrink_group([2])
        model = training.train(DistributedDataParallel(training.new_model()), rank)
        training.assert_same_parameters(model, training.train(training.new_model(), 0, 1))

    fresh(3).run(body, dying=[2])


@everywhere(4)
@pytest.mark.parametrize("members", [(0, 1, 2), (1, 2, 3)], ids=str)
def test_survivors_shrink_a_subgroup(fresh, placement, members):
    first, victim, last = members

    def body(rank, size):
        group = dist.new_group(list(members))
        meet("made")
        if rank in members:
            lose(victim, rank, group)
            group = shrink_group([1], group)
            assert gathered(rank, group) == [first, last]
            with raises_naming(dist.DistBackendError, f"rank {first}", f"rank {last}"):
                # dist.all_reduce would look in PyTorch's table of ranks, which may be wrong now.
                group.allreduce(torch.ones(1 + rank)).wait()

    fresh(placement).run(body, dying=[victim])


@everywhere(3)
def test_shrinking_with_abort_ends_the_calls_that_wait_for_a_stopped_rank(fresh, placement):
    job = fresh(placement)
    pids = job.pids

    def body(rank, size):
        meet("started")
        if rank == 2:
            return wait_for("shrunk")
        stop(pids[2])
        work = dist.all_reduce(torch.ones(4), async_op=True)
        shrink_group([2], shrink_flags=SHRINK_ABORT)
        with raises_naming(dist.DistBackendError, "aborted"):
            work.wait()
        assert gathered(rank) == [0, 1]
        if rank == 0:
            os.kill(pids[2], signal.SIGCONT)
            reach("shrunk")

    job.run(body)


@pytest.mark.deadline
def test_ranks_that_disagree_on_whom_to_exclude_form_no_group(fresh):
    def body(rank, size):
        options = ucc_rs.Options()
        options._timeout = timedelta(seconds=1)
        if rank < 3:  # Their new ranks would be 0, 1 and 2, of 3.
            with raises_naming(dist.DistBackendError, "timed out after 1s"):
                shrink_group([2 if rank == 1 else 3], pg_options=options)
        meet("failed")
        check_usable()

    fresh(4).run(body)


@everywhere(3)
def test_survivors_make_a_group_among_themselves(fresh, placement):
    def body(rank, size):
        meet("started")
        lose(0, rank)
        group = dist.new_group([1, 2], use_local_synchronization=True)
        assert gathered(rank, group) == [1, 2]

    fresh(placement).run(body, dying=[0])


@everywhere(3)
def test_survivors_start_again_on_the_same_store(fresh, placement):
    def body(rank, size):
        store = open_store()
        join_world(store=store)
        meet("started")
        lose(0, rank)
        dist.destroy_process_group()
        dist.init_process_group("ucc_rs", store=store, rank=rank - 1, world_size=2)
        assert gathered(rank) == [1, 2]
        check(Case("all_reduce", shape=(100_000,)))

    fresh(placement, join=False).run(body, dying=[0])


RESTARTED = """
import os, signal, sys
import torch, torch.distributed as dist, ucc_rs

dist.init_process_group("ucc_rs")
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.barrier()
if attempt == 0 and dist.get_rank() == 0:
    os.kill(os.getpid(), signal.SIGKILL)
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
sys.stdout.write(f"{total.item()} in attempt {attempt}\\n")
dist.destroy_process_group()
"""


def output_of(*arguments):
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_torchrun_restarts_the_job_on_a_store_that_holds_the_last_attempt(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(RESTARTED)
    port = free_port()
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1"]
    output = output_of("-m", "torch.distributed.run", *flags, f"--master-port={port}", script)
    assert output.splitlines() == ["3 in attempt 1"] * 2


@pytest.mark.slow
def test_the_example_loses_its_rank_0_and_takes_a_new_process_in():
    output = output_of(EXAMPLES / "survive_a_failure.py", "--victim=0")
    assert re.search(r"rank 0 \(.*\) died", output)
    steps = re.findall(r"step +\d+: loss (\S+) on (\d) ranks", output)
    assert "".join(ranks for _, ranks in steps) == ("33233" if HAS_RECONFIGURE else "33222")
    assert float(steps[-1][0]) < float(steps[0][0])
    sums = dict(re.findall(r"worker (\d) finished .* (\S+)", output))
    assert "".join(sorted(sums)) == ("123" if HAS_RECONFIGURE else "12")
    assert len(set(sums.values())) == 1
