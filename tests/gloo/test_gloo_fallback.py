"""Where ucc_rs cannot serve a group that asked for Gloo, all of its ranks take the real one."""

import re
import resource

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Case, check, check_usable
from harness.gloo import backend_of, join_as_gloo, runs_on_ucc_rs
from harness.needs import need_no_system
from harness.placement import on_hosts
from harness.rank import GROUP_TIMEOUT, meet, open_store, standard_error
from harness.versions import HAS_RECONFIGURE

NO_UCX = {"UCC_RS_LIBRARY_PATH": None}


def ours(lines):
    return [line for line in lines if "real Gloo" in line]


@pytest.mark.parametrize("lacking", [[0, 1], [3], [0, 1, 2, 3]], ids=str)
def test_without_ucx_on_some_host_all_take_gloo_with_one_warning(fresh, lacking):
    need_no_system("ucp")

    def body(rank, size):
        with standard_error() as lines:
            join_as_gloo()
            across, local = dist.new_group([1, 3]), dist.new_group([0, 1])
        check_usable()
        assert not runs_on_ucc_rs()
        if rank in (1, 3):
            check_usable(across)
            assert not runs_on_ucc_rs(across)
        if rank in (0, 1):
            check_usable(local)
            assert runs_on_ucc_rs(local)
        return ours(lines)

    job = fresh(on_hosts(0, 0, 1, 2), join=False, per_rank=dict.fromkeys(lacking, NO_UCX))
    [warning] = [line for lines in job.run(body) for line in lines]
    assert int(re.search(r"rank (\d)", warning)[1]) in lacking
    assert 'pip install "ucc-rs[ucx]"' in warning


def test_ucx_settings_that_it_cannot_start_with_do_not_stop_the_job(fresh):
    @fresh(on_hosts(0, 1), join=False, per_rank={1: {"UCX_TLS": "self"}}).run
    def _(rank, size):
        join_as_gloo()
        check_usable()
        assert not runs_on_ucc_rs()


def test_a_rank_that_cannot_make_shared_memory_does_not_stop_the_job(fresh):
    @fresh(3, join=False).run
    def _(rank, size):
        if rank == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        with standard_error() as lines:
            join_as_gloo()
        check_usable()
        assert not runs_on_ucc_rs()
        assert rank != 0 or "ulimit -f" in ours(lines)[0]


@pytest.mark.parametrize("without", [0, 3])
def test_if_one_rank_lacks_the_switch_the_others_name_it_and_join_it(fresh, without):
    @fresh(5, join=False).run
    def _(rank, size):
        with standard_error() as lines:
            join_as_gloo(replaced=rank != without)
        check_usable()
        check_usable(dist.new_group())
        assert not runs_on_ucc_rs()
        if rank != without:
            [line] = ours(lines)
            assert f"but rank {without} does not" in line and "UCC_RS_REPLACE_GLOO=1" in line


def test_a_rank_that_cannot_build_the_shim_says_so_and_all_take_gloo(fresh, tmp_path):
    no_shim = {"UCC_RS_CACHE_DIR": str(tmp_path), "CXX": "no-such-compiler"}

    @fresh(2, join=False, per_rank={1: no_shim}).run
    def _(rank, size):
        with standard_error() as lines:
            join_as_gloo()
        check_usable()
        assert not runs_on_ucc_rs()
        [line] = ours(lines)
        assert ("no-such-compiler" if rank == 1 else "but rank 1 does not") in line


def test_a_job_that_asks_gloo_for_tls_is_not_moved_to_plain_text(fresh):
    @fresh(1, join=False, GLOO_DEVICE_TRANSPORT="TCP_TLS").run
    def _(rank, size):
        # It has no certificate, or PyTorch's Gloo has no TLS. Either error is the real one's.
        with standard_error() as lines, pytest.raises(RuntimeError, match=r"(?i)tls|device"):
            join_as_gloo()
        assert "does not encrypt" in ours(lines)[0]


def test_a_merge_across_hosts_without_ucx_gives_gloo(fresh):
    need_no_system("ucp")

    @fresh(on_hosts(0, 1), join=False, **NO_UCX).run
    def _(rank, size):
        ucc_rs.replace_gloo()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        merged = dist.group.WORLD.merge_remote_group(open_store(), size, timeout=GROUP_TIMEOUT)
        total = torch.tensor([rank + 1])
        merged.allreduce(total).wait()
        assert total == 3 and runs_on_ucc_rs() and not runs_on_ucc_rs(merged)
        meet("done")


if HAS_RECONFIGURE:

    def test_reconfiguring_moves_to_gloo_and_back_as_the_hosts_demand(fresh):
        need_no_system("ucp")

        @fresh(on_hosts(0, 0, 1), join=False, per_rank={2: NO_UCX}).run
        def _(rank, size):
            join_as_gloo(enable_reconfigure=True)
            store = open_store()
            store.set(f"handle/{rank}", dist._get_reconfigure_handle())
            handles = [store.get(f"handle/{each}").decode() for each in range(size)]
            dist._reconfigure(1, handles).wait()
            assert not runs_on_ucc_rs() and backend_of().name() == "gloo"
            for operation in (
                "all_reduce",
                "broadcast",
                "all_gather",
                "all_gather_into_tensor",
                "gather",
                "scatter",
                "reduce_scatter_tensor",
                "all_to_all_single",
                "send_recv",
            ):
                check(Case(operation))
            dist.monitored_barrier()
            dist.barrier()
            if rank != 2:
                dist._reconfigure(2, handles[:2]).wait()
                check(Case("all_reduce"))
                assert runs_on_ucc_rs()
