"""Which route carries the bytes between hosts, and what it costs to get there."""

import os
import signal
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Case, check, check_usable
from harness.errors import raises_naming
from harness.model import reduced
from harness.needs import need_libucc, need_no_system, need_ucx_wheel
from harness.operations import OPERATIONS
from harness.placement import CLUSTERS, ENGINES, on_hosts, one_host
from harness.rank import join_world, meet, open_store
from harness.stores import SpyStore

MIB = 2**20

on_clusters = pytest.mark.parametrize("placement", CLUSTERS, ids=lambda each: each.name)
on_both_engines = pytest.mark.parametrize("engine", ENGINES)


def carried(route, group=None):
    return ucc_rs.describe(group)["routes"].get(route, {"bytes": 0})["bytes"]


def loaded(name):
    """The files of this library that the process has mapped."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split()[-1]) for line in lines if f"/{name}.so" in line}


def tcp_sockets(state):
    """The remote addresses of this process's TCP sockets in a state, as the kernel spells them."""
    mine = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        if descriptor.exists():
            mine.add(str(descriptor.readlink()))
    rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines()[1:])
    code = {"established": "01", "listening": "0A"}[state]
    return [row[2] for row in rows if row[3] == code and f"socket:[{row[9]}]" in mine]


@on_clusters
def test_describe_gives_the_route_that_carried_the_bytes(fresh, placement):
    network = {"native": "ucx", "ucc": "ucc"}[placement.engine]
    hosts = [config.host for config in placement.ranks]

    @fresh(placement).run
    def _(rank, size):
        check(Case("all_reduce", (MIB // 4,)))
        description = ucc_rs.describe()
        assert description["engine"] == placement.engine
        assert [(peer["host"], peer["route"]) for peer in description["peers"]] == [
            (f"node{hosts[peer]}", "shm" if hosts[peer] == hosts[rank] else network)
            for peer in range(size)
            if peer != rank
        ]
        is_leader = hosts.index(hosts[rank]) == rank
        # On hosts of equal size, every rank reduces one stripe between hosts.
        is_striped = len(set(map(hosts.count, hosts))) == 1
        for route in ("ucx", "ucc"):
            if is_striped and route == network:
                assert carried(route) >= MIB // hosts.count(hosts[rank])
            elif is_leader and route == network:
                assert carried(route) >= MIB
            else:
                assert carried(route) < 10_000

        # Point-to-point is never libucc's.
        before = carried("ucx"), carried("ucc")
        check(Case("send_recv", (MIB // 4,)))
        after = (rank + 1) % size
        if hosts[after] != hosts[rank]:
            assert carried("ucx") - before[0] >= MIB
            [peer] = [peer for peer in ucc_rs.describe()["peers"] if peer["rank"] == after]
            assert peer["transports"] == ["tcp/eth0"]
        assert carried("ucc") == before[1]


@pytest.mark.deadline
@on_both_engines
@pytest.mark.parametrize("hosts", [(0, 1, 0, 1), (0, 0, 0, 1)], ids=["2+2", "3+1"])
def test_each_byte_crosses_the_network_once_per_host(fresh, hosts, engine):
    job = fresh(on_hosts(*hosts, engine=engine))
    job.run(lambda rank, size: check_usable())
    # How many parts must cross between two hosts, in both directions together.
    least = {
        "all_reduce": 2,
        "broadcast": 1,
        # Under libucc each host sums half, and then the root collects.
        "reduce": 1.5 if engine == "ucc" else 1,
        "all_gather_into_tensor": 4,
        "reduce_scatter_tensor": 4,
        "gather": hosts.count(1),
        "scatter": hosts.count(1),
        "all_to_all_single": 2 * hosts.count(0) * hosts.count(1),
    }
    crossed = {}
    for operation in least:
        before = sum(host.bytes_sent() for host in job.hosts)
        job.run(lambda rank, size, operation=operation: check(Case(operation, (MIB // 2,))))
        crossed[operation] = (sum(host.bytes_sent() for host in job.hosts) - before) / (2 * MIB)
    # TCP may send a segment twice. Crossing once per rank would at least double a figure.
    assert crossed == {name: pytest.approx(1.2 * n, rel=0.17) for name, n in least.items()}


@on_both_engines
def test_every_rank_of_a_host_carries_its_stripe(fresh, engine):
    route = {"native": "ucx", "ucc": "ucc"}[engine]

    def carried_by_each_call(rank, size):
        counts = [carried(route)]
        for operation in ("all_gather_into_tensor", "all_gather", "reduce_scatter_tensor"):
            check(Case(operation, (MIB // 4,)))
            counts.append(carried(route))
        return [after - before for before, after in pairwise(counts)]

    # A rank's part crosses once each way, whether or not it is its host's leader.
    for counts in fresh(on_hosts(0, 1, 0, 1, engine=engine)).run(carried_by_each_call):
        assert counts == pytest.approx([2 * MIB] * 3, rel=0.01)


@pytest.mark.parametrize("hosts", [(0, 1, 2, 3, 4), (0, 1, 2, 0, 1, 2)], ids=["5x1", "3x2"])
def test_many_hosts_are_exact_and_name_the_rank_whose_long_call_differs(fresh, hosts):
    @fresh(on_hosts(*hosts)).run
    def _(rank, size):
        for count in (3, 5001, 150_001):
            for operation in OPERATIONS:
                check(Case(operation, (count,), root=3))
            for operation in ("all_reduce", "reduce_scatter_tensor"):
                check(Case(operation, (count,), dtype=torch.bfloat16))
        # Both calls send data before they have heard from any host.
        with raises_naming(dist.DistBackendError, "called broadcast", "called all_reduce"):
            if hosts[rank] == 1:
                dist.broadcast(torch.ones(100_000), 1)
            else:
                dist.all_reduce(torch.ones(100_000))


def test_auto_keeps_to_the_native_engine_over_tcp(fresh):
    need_libucc()
    for description in fresh(on_hosts(0, 1, engine="auto")).run(lambda *_: ucc_rs.describe()):
        assert description["engine"] == "native"
        assert "TCP" in description["peers"][0]["reason"]


@on_both_engines
def test_the_deterministic_variable_gives_the_bits_of_one_host(fresh, engine):
    @fresh(on_hosts(0, 1, 0, 1, engine=engine), UCC_RS_DETERMINISTIC="1").run
    def _(rank, size):
        for count in (100, 200_003):
            inputs = torch.randn(size, count, generator=torch.Generator().manual_seed(count))
            result = inputs[rank].clone()
            dist.all_reduce(result)
            assert torch.equal(result, reduced("SUM", list(inputs)))
            assert not torch.equal(result, (inputs[0] + inputs[2]) + (inputs[1] + inputs[3]))
        description = ucc_rs.describe()
        assert (description["deterministic"], description["engine"]) == (True, "native")


def test_engine_ucc_sends_a_one_host_group_through_libucc(fresh):
    @fresh(one_host(3, UCC_RS_ENGINE="ucc")).run
    def _(rank, size):
        for operation in OPERATIONS:
            check(Case(operation, (1001,), root=1))
        for operation in [
            *("barrier", "broadcast", "all_reduce", "reduce", "gather", "scatter"),
            *("all_gather", "all_gather_uneven", "reduce_scatter", "reduce_scatter_uneven"),
            *("all_to_all_single", "all_to_all_single_uneven"),
        ]:
            before = ucc_rs.describe()["routes"]["ucc"]["calls"]
            check(Case(operation, (100_003,)))
            assert ucc_rs.describe()["routes"]["ucc"]["calls"] > before, operation
        assert {peer["route"] for peer in ucc_rs.describe()["peers"]} == {"ucc"}


def test_engine_ucc_allows_a_group_of_one_rank(fresh):
    fresh(1, UCC_RS_ENGINE="ucc").run(lambda rank, size: check_usable())


def test_a_groups_options_override_the_environment(fresh):
    need_libucc()

    @fresh(on_hosts(0, 1), UCC_RS_DETERMINISTIC="1").run
    def _(rank, size):
        group = dist.new_group(pg_options=ucc_rs.Options(engine="ucc", deterministic=False))
        check_usable(group)
        check_usable()
        assert carried("ucc", group) > 0 == carried("ucc")
        assert ucc_rs.describe()["deterministic"] > ucc_rs.describe(group)["deterministic"]


@on_both_engines
def test_ucx_net_devices_chooses_the_interface(fresh, engine):
    job = fresh(on_hosts(0, 1, engine=engine), UCX_NET_DEVICES="eth1")
    for index, host in enumerate(job.hosts):
        job.network.plug(host, "eth1", f"10.77.1.{index + 1}")

    @job.run
    def _(rank, size):
        check(Case("all_reduce", (MIB // 4,)))
        assert ucc_rs.describe()["peers"][0]["transports"] == ["tcp/eth1"]

    assert all(host.bytes_sent() < MIB // 10 for host in job.hosts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", ["UCX_TCP_TX_SEG_SIZE=16k", "UCX_TCP_RX_SEG_SIZE=64k", "UCX_RNDV_THRESH=0"]
)
def test_a_users_ucx_setting_works_beside_ours(fresh, setting):
    @fresh(on_hosts(0, 1), **dict([setting.split("=")])).run
    def _(rank, size):
        for operation in ("all_reduce", "send_recv"):
            for count in (1, MIB):
                check(Case(operation, (count,)))


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["UCX_TCP_TX_SEG_SIZE=16k", "UCX_TCP_RX_SEG_SIZE=1m"])
def test_a_segment_size_works_on_all_hosts_and_is_refused_on_some(fresh, setting):
    variables = dict([setting.split("=")])

    @fresh(on_hosts(0, 1), join=False, per_rank={1: variables}).run
    def _(rank, size):
        with raises_naming(dist.DistBackendError, "rank 1", setting):
            join_world()

    @fresh(on_hosts(0, 1), **variables).run
    def _(rank, size):
        for operation in ("all_reduce", "send_recv"):
            check(Case(operation, (MIB,)))


def test_a_users_value_replaces_ours(fresh):
    @fresh(on_hosts(0, 1), join=False, UCX_RNDV_SCHEME="no_such_scheme").run
    def _(rank, size):
        with raises_naming(dist.DistBackendError, "UCX", "UCX_RNDV_SCHEME"):
            join_world()


def test_libucc_reads_the_users_variables(fresh):
    @fresh(on_hosts(0, 1, engine="ucc"), UCC_TL_UCP_TUNE="allreduce:0").run
    def _(rank, size):
        check(Case("broadcast"))
        meet("broadcast")
        with raises_naming(dist.DistBackendError, "libucc", r"UCC_\*"):
            check(Case("all_reduce"))


def test_a_one_host_job_loads_neither_library(fresh):
    need_libucc()

    @fresh(2).run
    def _(rank, size):
        check_usable()
        assert not loaded("libucp") and not loaded("libucc")
        check_usable(dist.new_group(pg_options=ucc_rs.Options(engine="ucc")))
        assert len(loaded("libucp")) == len(loaded("libucc")) == 1


@on_both_engines
def test_the_libraries_leave_signals_and_the_environment_alone(fresh, engine):
    def state():
        status = Path("/proc/self/status").read_text()
        caught = int(status.partition("SigCgt:")[2].split()[0], 16)
        # The C library takes signals 32 and 33 when the first thread starts.
        handled = [number for number in signal.Signals if caught >> (number - 1) & 1]
        return handled, os.popen("env").read()

    @fresh(on_hosts(0, 1, engine=engine), join=False).run
    def _(rank, size):
        before = state()
        join_world()
        check_usable()
        assert state() == before


def test_the_wheel_alone_is_enough(fresh):
    wheel = need_ucx_wheel()
    need_no_system("ucp")

    @fresh(on_hosts(0, 1, 0, engine="auto"), join=False, UCC_RS_LIBRARY_PATH=None).run
    def _(rank, size):
        sys.path.append(str(wheel))
        join_world()
        for operation in OPERATIONS:
            check(Case(operation, (70_001,)))
        [library] = loaded("libucp")
        assert library.is_relative_to(wheel.resolve())
        assert "libucx" not in sys.modules


@on_both_engines
def test_containers_of_one_machine_talk_over_the_network(fresh, engine):
    @fresh(on_hosts(0, 1, 0, engine=engine, one_kernel=True)).run
    def _(rank, size):
        for operation in ("all_reduce", "all_to_all_single", "send_recv"):
            check(Case(operation, (MIB // 4,)))
        if rank == 1:
            assert carried("ucx") >= MIB
            assert "shm" not in {peer["route"] for peer in ucc_rs.describe()["peers"]}


def test_a_rank_touches_as_many_keys_of_the_store_in_a_large_world_as_in_a_small_one(fresh):
    def keys_touched(rank, size):
        store = SpyStore(open_store())
        join_world(store=store)
        check_usable()
        # Waiting repeats reads, as often as time passes. It adds no key and no write.
        writes = [call for call in store.calls if call[0] in ("set", "append", "add")]
        return len(writes), len({key for _, key in store.calls})

    small = fresh(on_hosts(0, 1), join=False).run(keys_touched)
    large = fresh(on_hosts(*[0, 1, 2] * 4), join=False).run(keys_touched)
    assert max(writes for writes, _ in large) == max(writes for writes, _ in small) > 0
    assert max(keys for _, keys in large) <= max(keys for _, keys in small) + 1


def test_data_connections_are_made_on_first_use(fresh):
    def connected_hosts():
        return {int(address[:2], 16) - 1 for address in tcp_sockets("established")}

    @fresh(on_hosts(*range(8))).run
    def _(rank, size):
        opposite = rank ^ 5
        # Forming a group reaches only a host's neighbours, and its peers in the log h steps.
        assert opposite not in connected_hosts()
        meet("counted")
        sent = dist.isend(torch.ones(1), opposite)
        dist.recv(torch.empty(1), opposite)
        sent.wait()
        assert opposite in connected_hosts()


def test_all_groups_share_one_worker_and_its_connections(fresh):
    @fresh(on_hosts(0, 1)).run
    def _(rank, size):
        check_usable()
        # Each worker listens on a port of its own.
        listening, established = len(tcp_sockets("listening")), len(tcp_sockets("established"))
        for _ in range(8):
            check_usable(dist.new_group())
        assert len(tcp_sockets("listening")) == listening > 0
        assert len(tcp_sockets("established")) <= established


@pytest.mark.deadline
@on_both_engines
def test_a_rank_that_waits_on_the_network_sleeps(fresh, engine):
    @fresh(on_hosts(0, 0, 1, engine=engine)).run
    def _(rank, size):
        check_usable()
        for operation in ("all_reduce", "send_recv"):
            before = time.process_time()
            if rank == 2:
                time.sleep(1)
            check(Case(operation, root=2))
            # Processor time does not grow with the machine's load. Spinning would use 1 s.
            assert time.process_time() - before < 0.1
