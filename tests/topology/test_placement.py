"""`bind`, `check` and the engine's own use of the topology, on hosts made to have two sockets."""

import os
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.hardware import GPU_UUIDS, make_two_sockets, two_cpus
from harness.placement import on_hosts
from harness.rank import join_world, standard_error
from ucc_rs import topology

UNFILTERED = {f"{runtime}_VISIBLE_DEVICES": None for runtime in ("CUDA", "ROCR", "HIP")}


@pytest.fixture
def two_sockets(fresh, tmp_path):
    def start(*hosts, **environment):
        job = fresh(on_hosts(*hosts), join=False, **UNFILTERED, **environment)
        for host in job.hosts:
            make_two_sockets(host, tmp_path / host.name)
        return job

    return start


def problems(report):
    return [(finding.problem, finding.ranks) for finding in report.findings]


def test_bind_moves_every_thread_beside_the_ranks_gpu_and_sets_no_variable(two_sockets):
    cpus = two_cpus()

    @two_sockets(0, 0).run
    def _(rank, size):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
        os.sched_setaffinity(0, [cpus[rank]])
        assert topology.suggested_device() == 1 - rank
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        variables = dict(os.environ)

        assert topology.bind() == topology.bind() == (rank, [cpus[1 - rank]], rank)
        threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
        assert len(threads) > 1
        assert all(os.sched_getaffinity(thread) == {cpus[1 - rank]} for thread in threads)
        assert topology.suggested_device() == rank
        assert dict(os.environ) == variables

        os.environ["ROCR_VISIBLE_DEVICES"] = f"{GPU_UUIDS[1]},{GPU_UUIDS[0]}"
        assert topology.suggested_device() == 1 - rank


@pytest.mark.parametrize("backend", ["ucc_rs", "gloo"])
def test_check_finds_each_problem_and_its_cure_works(two_sockets, backend):
    first, second = two_cpus()

    @two_sockets(0, 0, 1, UCC_RS_LOG="off").run
    def tables(rank, size):
        os.sched_setaffinity(0, [first])
        join_world(backend=backend)
        assert problems(topology.check()) == [("crowded", [0, 1])]
        assert problems(topology.check(device=1)) == [("crowded", [0, 1]), ("shared_gpu", [0, 1])]
        report = topology.check(device=rank % 2)
        assert problems(report)[1:] == [("far_from_gpu", [0]), ("far_from_gpu", [2])]
        assert all("ucc-rs exec --bind" in finding.cure for finding in report.findings)

        os.environ.update(LOCAL_RANK=str(rank % 2), LOCAL_WORLD_SIZE="2")
        topology.bind()
        cured = topology.check(device=rank % 2)
        assert cured.findings == []
        assert cured.placements[rank].pid == os.getpid()
        assert [
            (each.host, each.cpus, each.gpu, each.nearest_nic) for each in cured.placements
        ] == [
            ("node0", [second], 0, "eth1"),
            ("node0", [first], 1, "eth0"),
            ("node1", [second], 0, "eth1"),
        ]

        pair = dist.new_group([1, 2])
        if rank > 0:
            assert [each.rank for each in topology.check(pair).placements] == [1, 2]
        with pytest.raises(ValueError, match=r"rank 2 \(host node1\).*device 5"):
            topology.check(device=5 if rank == 2 else 0)
        return str(report)

    assert len(set(tables)) == 1
    assert tables[0].split()[:4] == ["rank", "host", "pid", "CPUs"]
    assert f"On node0, ranks 0-1 crowd onto CPU {first}: 1 of the job's 2 cores." in tables[0]


@pytest.mark.parametrize("is_crowded", [True, False])
def test_the_backend_warns_once_if_ranks_crowd_and_does_not_move_them(fresh, is_crowded):
    cpus = two_cpus()

    @fresh(2, join=False).run
    def logs(rank, size):
        mine = {cpus[0 if is_crowded else rank]}
        os.sched_setaffinity(0, mine)
        with standard_error() as lines:
            join_world()
            dist.barrier(dist.new_group([0, 1]))
        assert os.sched_getaffinity(0) == mine
        return [line for line in lines if "crowd" in line]

    assert [len(lines) for lines in logs] == [is_crowded, 0]
    assert all("ranks 0-1" in line and "ucc-rs exec --bind" in line for line in logs[0])


@pytest.mark.parametrize(("chosen", "used"), [(None, "eth1"), ("eth0", "eth0")])
def test_the_engine_takes_the_nearest_nic_unless_the_user_chose(two_sockets, chosen, used):
    cpu = two_cpus()[1]
    job = two_sockets(0, 1, UCX_NET_DEVICES=chosen)
    for index, host in enumerate(job.hosts):
        job.network.plug(host, "eth1", f"10.77.0.{index + 101}")

    @job.run
    def _(rank, size):
        os.sched_setaffinity(0, [cpu])
        join_world()
        total = torch.ones(1000)
        dist.all_reduce(total)
        assert total.eq(2).all()
        assert ucc_rs.describe()["peers"][0]["transports"] == [f"tcp/{used}"]


def test_a_ranks_shared_memory_prefers_its_own_node(fresh):
    cpus = two_cpus()
    nodes = [next(n.id for n in topology.read().numa_nodes if cpu in n.cpus) for cpu in cpus]

    @fresh(2, join=False).run
    def _(rank, size):
        os.sched_setaffinity(0, [cpus[rank]])
        join_world()
        rows = Path("/proc/self/numa_maps").read_text().splitlines()
        assert {row.split()[1] for row in rows if "memfd:" in row} == {f"prefer:{n}" for n in nodes}
