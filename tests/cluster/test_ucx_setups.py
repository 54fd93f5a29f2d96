"""UCX is set up for its version, the job's size and the host's NICs."""

import os
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Case, check
from harness.errors import blames
from harness.hosts import host_address
from harness.needs import fail_or_skip
from harness.paths import ROOT
from harness.placement import on_hosts
from harness.rank import join_world, meet

pytestmark = pytest.mark.deadline


def check_traffic():
    for operation in ("all_reduce", "all_to_all_single", "send_recv"):
        for count in (3, 1_000_000):
            check(Case(operation, (count,)))


def need_prefix(name):
    prefix = ROOT / ".deps" / name
    if not (prefix / "lib" / "libucp.so.0").exists():
        fail_or_skip(f"the tests of the UCX in .deps/{name} (make test installs it)")
    return prefix


@pytest.fixture(scope="module")
def fake_nic_library(tmp_path_factory):
    prefix, folder = need_prefix("ucc"), tmp_path_factory.mktemp("fake_nic")
    source, lib = Path(__file__).with_name("fake_nic.cpp"), prefix / "lib"
    link = [f"-L{lib}", f"-Wl,-rpath,{lib},--no-as-needed", "-lucp", "-ldl"]
    command = ["c++", "-shared", "-fPIC", f"-I{prefix}/include", source, *link]
    subprocess.run([*command, "-o", folder / "libucp.so.0"], check=True)
    return folder


@pytest.fixture
def with_fake_nic(fresh, fake_nic_library, tmp_path):
    """Gives a job of two hosts, and a function that lists how rank 0 has started UCX."""

    def start(nic, **variables):
        logs = {rank: {"FAKE_NIC_LOG": str(tmp_path / f"log{rank}")} for rank in range(2)}
        variables |= {"FAKE_NIC": nic, "UCC_RS_LIBRARY_PATH": str(fake_nic_library)}
        job = fresh(on_hosts(0, 1), join=False, per_rank=logs, **variables)
        return job, lambda: (tmp_path / "log0").read_text().splitlines()

    return start


def output_of_joining_and_talking(job, folder):
    """What each rank prints, UCX's own log included."""

    def body(rank, size):
        path = folder / f"output{rank}"
        with path.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        join_world()
        check_traffic()
        return path.read_text()

    return job.run(body)


@pytest.mark.parametrize("old_ranks", [[0, 1], [0], [1]], ids=["both", "first", "second"])
def test_the_oldest_ucx_works_with_itself_and_with_the_newest(fresh, tmp_path, old_ranks):
    old = {"UCC_RS_LIBRARY_PATH": str(need_prefix("ucx-oldest"))}
    job = fresh(on_hosts(0, 1), join=False, per_rank=dict.fromkeys(old_ranks, old))
    assert output_of_joining_and_talking(job, tmp_path) == ["", ""]
    is_old = job.run(lambda *_: "ucx-oldest" in Path("/proc/self/maps").read_text())
    assert is_old == [rank in old_ranks for rank in range(2)]


def test_ucx_starts_once_and_is_told_the_size_of_the_whole_job(with_fake_nic, tmp_path):
    job, starts = with_fake_nic(None, RANK="5", WORLD_SIZE="300")
    assert output_of_joining_and_talking(job, tmp_path) == ["", ""]
    assert starts() == ["events=1 endpoints=300"]


def test_a_nic_that_does_not_reach_the_peers_is_warned_of_once(with_fake_nic, tmp_path):
    job, _ = with_fake_nic("rc_verbs/mlx5_0:1")
    for output in output_of_joining_and_talking(job, tmp_path):
        assert output.count("UCX reaches another host over TCP") == 1, output


def test_a_nic_that_cannot_wake_a_thread_is_polled(with_fake_nic):
    job, starts = with_fake_nic("srd/efa0:1")

    @job.run
    def _(rank, size):
        join_world()
        check_traffic()
        # Only the progress threads move this.
        tensor = torch.ones(4_000_000)
        work = dist.all_reduce(tensor, async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        assert tensor.eq(2).all()
        # An idle rank answers too, and so is called late and not stopped.
        group = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 0:
            with blames(1) as caught:
                dist.barrier(group)
            assert "does not answer" not in str(caught.value)
        meet("asked")

    assert starts()[-1] == "events=0 endpoints=2"


@pytest.mark.parametrize("second_network", [False, True], ids=["one-network", "two-networks"])
def test_a_hosts_ranks_take_different_nics_only_within_a_network(fresh, second_network):
    def launched(rank):
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return dict(zip(names, map(str, (rank, 4, rank // 2, 2)), strict=True))

    job = fresh(on_hosts(0, 1, 0, 1), per_rank={rank: launched(rank) for rank in range(4)})
    for index, host in enumerate(job.hosts):
        # Only one host has the second network, so a rank that kept that alone would reach nobody.
        if index == 0 or not second_network:
            job.network.plug(host, "eth1", host_address(index + 100, int(second_network)))

    def devices(rank, size):
        check_traffic()
        peers = ucc_rs.describe()["peers"]
        return {transport for peer in peers for transport in peer["transports"]}

    second = "tcp/eth0" if second_network else "tcp/eth1"
    assert job.run(devices) == [{"tcp/eth0"}] * 2 + [{second}] * 2
