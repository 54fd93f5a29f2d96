"""A cluster that is set up badly works, or gives every rank a clear error in time."""

import re
import socket
import subprocess
import sys
from datetime import timedelta
from importlib.metadata import version

import pytest
import torch.distributed as dist

import ucc_rs
from harness.calls import Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.needs import need_no_system, need_ucx_wheel
from harness.placement import ENGINES, on_hosts
from harness.rank import join_world, open_store
from harness.stores import SpyStore

pytestmark = pytest.mark.deadline

SHORT = timedelta(seconds=3)
NO_LIBRARIES = {"UCC_RS_LIBRARY_PATH": None}

on_both_engines = pytest.mark.parametrize("engine", ENGINES)


def old_library(folder, name, function):
    source = f'extern "C" void {function}(int* a, int* b, int* c) {{ *a = 1, *b = 1, *c = 0; }}'
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / name]
    subprocess.run(command, input=source, text=True, check=True)
    return {"UCC_RS_LIBRARY_PATH": str(folder)}


def check_traffic():
    for operation in ("all_reduce", "all_to_all_single", "send_recv"):
        for count in (3, 300_000):
            check(Case(operation, (count,)))


@on_both_engines
def test_a_host_without_ucx_is_named_with_the_pip_command(fresh, engine):
    need_no_system("ucp")

    @fresh(on_hosts(0, 0, 1, engine=engine), join=False, per_rank={2: NO_LIBRARIES}).run
    def _(rank, size):
        with blames(2, re.escape('pip install "ucc-rs[ucx]"')):
            join_world()


def test_libucc_on_some_hosts_only_leaves_all_on_the_native_engine(fresh):
    wheel = need_ucx_wheel()
    need_no_system("ucc")

    @fresh(on_hosts(0, 0, 1, engine="ucc"), join=False, per_rank={2: NO_LIBRARIES}).run
    def _(rank, size):
        sys.path.append(str(wheel))
        join_world()
        check_traffic()
        description = ucc_rs.describe()
        assert description["engine"] == "native"
        for peer in description["peers"]:
            assert peer["route"] == "shm" or "rank 2 (host node1" in peer["reason"]


def test_engine_ucc_with_libucc_nowhere_says_how_to_get_it(fresh, tmp_path):
    wheel = need_ucx_wheel()
    need_no_system("ucc")
    old = old_library(tmp_path, "libucc.so.1", "ucc_get_version")

    @fresh(on_hosts(0, 1, engine="ucc"), join=False, **old).run
    def _(rank, size):
        sys.path.append(str(wheel))
        with raises_naming(dist.DistBackendError, "conda-forge", r"1\.1\.0", r"1\.5"):
            join_world()


def test_a_ucx_that_is_too_old_is_named_with_both_versions(fresh, tmp_path):
    need_no_system("ucp")
    old = old_library(tmp_path, "libucp.so.0", "ucp_get_version")

    @fresh(on_hosts(0, 1), join=False, per_rank={1: old}).run
    def _(rank, size):
        with blames(1, r"1\.1\.0", r"1\.14"):
            join_world()


def test_different_versions_of_ucc_rs_are_named(fresh):
    @fresh(on_hosts(0, 0, 1), join=False).run
    def _(rank, size):
        ours = version("ucc-rs").encode()
        other = re.sub(rb"\d", b"9", ours)

        def swap(value):
            # To rank 2 the others seem to run another version, and to them it does.
            pattern = re.escape(ours) + b"|" + re.escape(other)
            return re.sub(pattern, lambda found: other if found[0] == ours else ours, value)

        store = SpyStore(open_store(), swap) if rank == 2 else open_store()
        with raises_naming(dist.DistBackendError, "rank 2", ours.decode(), other.decode()):
            join_world(store=store)


@pytest.mark.parametrize("setting", ["UCC_RS_ENGINE=auto", "UCC_RS_DETERMINISTIC=1"])
def test_ranks_that_ask_for_different_engines_are_named(fresh, setting):
    @fresh(on_hosts(0, 0, 1), join=False, per_rank={2: dict([setting.split("=")])}).run
    def _(rank, size):
        with blames(2, setting):
            join_world()


@pytest.mark.slow
@on_both_engines
@pytest.mark.parametrize("fault", ["silent", "no_route"])
def test_an_unreachable_host_is_named(fresh, engine, fault):
    job = fresh(on_hosts(0, 0, 1, 2, engine=engine), join=False)
    if fault == "silent":
        job.hosts[2].cut_off()
    else:
        job.hosts[2].shell("ip address flush dev eth0; ip address add 10.77.9.3/24 dev eth0")

    def run(rank, size):
        # The host that is cut off cannot tell that the fault is its own.
        lost = raises_naming(dist.DistBackendError, "node[01]") if rank == 3 else blames(3)
        with lost as caught:
            join_world(timeout=SHORT)
            check_usable()
        assert "UCX_NET_DEVICES" in str(caught.value)

    job.run(run, seconds=20)


@on_both_engines
def test_a_host_name_may_resolve_to_loopback(fresh, engine):
    job = fresh(on_hosts(0, 1, engine=engine))
    for host in job.hosts:
        host.resolve({host.name: "127.0.1.1"})

    @job.run
    def _(rank, size):
        assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
        check_traffic()


@pytest.mark.slow
@on_both_engines
@pytest.mark.parametrize("dead", ["eno1", "eth1"])
@pytest.mark.parametrize("addresses", ["alike", "distinct"])
def test_an_interface_that_leads_nowhere_is_avoided_or_explained(fresh, engine, dead, addresses):
    job = fresh(on_hosts(0, 1, engine=engine), join=False)
    for index, host in enumerate(job.hosts):
        last = 1 if addresses == "alike" else index + 1
        job.network.plug(host, dead, f"10.77.5.{last}", connected=False)

    def run(rank, size):
        try:
            join_world(timeout=SHORT)
            check_traffic()
        except dist.DistBackendError as error:
            assert "UCX_NET_DEVICES" in str(error) and f"node{1 - rank}" in str(error)
            return False
        return True

    works = job.run(run, seconds=20)
    assert works[0] == works[1]


@on_both_engines
@pytest.mark.parametrize("hint", ["bridge", "variable"])
def test_the_interface_that_connects_is_found(fresh, engine, hint):
    variables = {"UCX_NET_DEVICES": "eth0"} if hint == "variable" else {}
    job = fresh(on_hosts(0, 1, engine=engine), **variables)
    for index, host in enumerate(job.hosts):
        if hint == "bridge":
            host.shell("ip link add docker0 type bridge; ip address add 10.77.5.1/24 dev docker0")
            job.network.plug(host, "port", "10.77.6.1", connected=False)
            host.shell("ip address flush dev port; ip link set port master docker0")
            host.shell("ip link set docker0 up")
        else:
            job.network.plug(host, "eno1", f"10.77.5.{index + 1}", connected=False)
    job.run(lambda rank, size: check_traffic())


@on_both_engines
@pytest.mark.parametrize("transports", ["ib,cuda_copy", "sm,self"])
def test_transports_that_a_host_lacks_are_named(fresh, engine, transports):
    job = fresh(on_hosts(0, 0, 1, engine=engine), join=False, per_rank={2: {"UCX_TLS": transports}})

    @job.run
    def _(rank, size):
        with blames(2, f"UCX_TLS={transports}"):
            join_world(timeout=timedelta(seconds=10))
            check_usable()


@on_both_engines
def test_ucx_tls_may_name_missing_transports_beside_tcp(fresh, engine):
    fresh(on_hosts(0, 1, engine=engine), UCX_TLS="ib,tcp").run(lambda *_: check_traffic())
