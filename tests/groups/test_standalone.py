"""Backends outside PyTorch's world: ucc_rs.Backend, and groups merged from several worlds."""

import os
import pickle
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import check_usable
from harness.commands import run
from harness.errors import blames, raises_naming
from harness.process import everywhere
from harness.rank import meet, open_store


@everywhere(3)
def test_a_backend_needs_no_world(fresh, placement):
    @fresh(placement, join=False).run
    def _(rank, size):
        options = ucc_rs.Options(deterministic=True)
        timeout = timedelta(seconds=40)
        backend = ucc_rs.Backend(open_store(), rank, size, timeout=timeout, options=options)
        total = torch.full([100_000], rank + 1)
        backend.allreduce(total).wait()
        assert (total == 6).all() and not dist.is_initialized()
        assert (backend.rank(), backend.size(), backend.options._timeout) == (rank, size, timeout)
        assert ucc_rs.describe(backend)["deterministic"]
        backend.shutdown()


def test_bad_arguments_are_refused(fresh):
    @fresh(1, join=False).run
    def _(rank, size):
        store = dist.HashStore()
        for arguments, words in [
            ((None, 0, 1), "no store"),
            ((store, 1, 1), "Rank 1"),
            ((store, -1, 1), "Rank -1"),
            ((store, 0, 1, timedelta(seconds=-1)), "negative"),
        ]:
            with raises_naming(ValueError, words):
                ucc_rs.Backend(*arguments)


def test_a_death_in_a_standalone_backend_is_not_laid_on_the_worlds_rank_of_that_number(fresh):
    def body(rank, size):
        # Process 2 is rank 1 here.
        if rank != 1:
            backend = ucc_rs.Backend(dist.PrefixStore("own", open_store()), rank // 2, 2)
        meet("formed")
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0:
            with blames(1, world_rank=2):
                backend.barrier().wait()
        else:
            # Rank 0 has the time to look for dead members.
            time.sleep(1)
        check_usable(dist.new_group([0, 1], use_local_synchronization=True))

    fresh(3).run(body, dying=[2])


@pytest.mark.parametrize("name", ["ucc_rs", "gloo"])
@everywhere(4)
def test_two_worlds_merge(fresh, placement, name):
    @fresh(placement, join=False).run
    def _(rank, size):
        ucc_rs.replace_gloo()
        half = dist.PrefixStore(f"world-{rank // 2}", open_store())
        dist.init_process_group(name, store=half, rank=rank % 2, world_size=2)
        store = dist.PrefixStore("merged", open_store())
        merged = dist.group.WORLD.merge_remote_group(
            store, size, timedelta(seconds=40), None, "both"
        )
        ranks = torch.zeros(size, dtype=torch.int64)
        ranks[merged.rank()] = 1 + rank
        merged.allreduce(ranks).wait()
        assert sorted(ranks.tolist()) == [1, 2, 3, 4]
        described = ucc_rs.describe(merged)
        assert (described["group"], described["size"]) == ("both", 4)
        check_usable()
        meet("done")


def test_options_pickle_with_every_setting():
    options = ucc_rs.Options(engine="native", deterministic=False)
    options._timeout, options.group_name = timedelta(seconds=7), "dp"
    options.global_ranks_in_group = [4, 2]
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        copy = pickle.loads(pickle.dumps(options, protocol))
        assert (copy.engine, copy.deterministic) == ("native", False)
        assert (copy._timeout, copy.group_name) == (timedelta(seconds=7), "dp")
        assert copy.global_ranks_in_group == [4, 2]
    assert pickle.loads(pickle.dumps(ucc_rs.Options())).deterministic is None


@pytest.mark.slow
def test_pickled_options_open_in_a_process_that_has_imported_nothing():
    pickled = pickle.dumps(ucc_rs.Options(engine="ucc")).hex()
    code = f"import pickle; print(pickle.loads(bytes.fromhex({pickled!r})))"
    assert run(sys.executable, "-c", code).stdout.strip() == (
        "ucc_rs.Options(engine='ucc', deterministic=None)"
    )
