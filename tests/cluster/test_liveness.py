"""Connections between hosts: how their end is noticed, and how they are made again.

Every run ends long before its group's timeout would, so no timeout can explain an error.
"""

import os
import resource
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness.calls import Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.placement import on_hosts
from harness.rank import has_reached, meet, reach, wait_for

pytestmark = pytest.mark.deadline

SECONDS = 15


def die_before_a_forked_child(survivors):
    if os.fork() == 0:
        deadline = time.monotonic() + 2 * SECONDS
        while time.monotonic() < deadline and not all(
            has_reached(f"raised-{r}") for r in survivors
        ):
            time.sleep(0.05)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def lose_rank_1(rank, size):
    if rank == 1:
        die_before_a_forked_child([other for other in range(size) if other != 1])
    with blames(1, "died"):
        dist.barrier()
    reach(f"raised-{rank}")


def allow_only(job, ports, verdict):
    for host in job.hosts:
        host.nft(
            "add table inet wall\n"
            "add chain inet wall in { type filter hook input priority 0; }\n"
            'add rule inet wall in iifname != "lo" tcp flags & (syn | ack) == syn '
            f"tcp dport != {ports} {verdict}"
        )


@pytest.mark.parametrize("hosts", [(0, 1), (0, 1, 0, 1)], ids=["alone", "first-of-two"])
def test_a_forked_child_does_not_hide_a_death_from_other_hosts(fresh, hosts):
    fresh(on_hosts(*hosts)).run(lose_rank_1, seconds=SECONDS, dying=[1])


def test_a_death_is_noticed_through_a_firewall_and_past_a_dead_interface(fresh):
    job = fresh(on_hosts(0, 1), UCX_TCP_PORT_RANGE="7000-7099", UCX_NET_DEVICES="eth0")
    allow_only(job, "7000-7099", "drop")
    for index, host in enumerate(job.hosts):
        job.network.plug(host, "eno1", f"10.77.5.{index + 1}", connected=False)
    job.run(lose_rank_1, seconds=SECONDS, dying=[1])


def test_a_firewall_that_refuses_all_but_ucx_fails_nothing(fresh):
    job = fresh(on_hosts(0, 1), UCX_TCP_PORT_RANGE="7000")
    allow_only(job, "7000", "reject with tcp reset")

    @job.run
    def _(rank, size):
        check_usable()
        # Longer than a closed connection takes to count as a death.
        time.sleep(1.5)
        check_usable()


@pytest.mark.parametrize("noticing", [[0], [0, 1]], ids=["one-side", "both-sides"])
def test_a_new_group_works_after_a_link_has_failed_and_the_old_one_stays_failed(fresh, noticing):
    job = fresh(on_hosts(0, 1))
    hosts = job.hosts
    for rank in noticing:
        hosts[rank].shell("echo 1 > /proc/sys/net/ipv4/tcp_retries2")

    def flap(rank, size):
        group = dist.new_group()
        for turn in range(2):
            check_usable(group)
            meet(f"worked {turn}")
            if rank == 0:
                hosts[1].cut_off()
            meet(f"cut {turn}")
            if rank in noticing:
                with blames(1 - rank, "network"):
                    dist.barrier(group)
            meet(f"noticed {turn}")
            if rank == 0:
                hosts[1].reconnect()
            meet(f"mended {turn}")
            old, group = group, dist.new_group(timeout=timedelta(seconds=60))
            check(Case("all_reduce", (300_000,)), group)
            with blames(1 - rank):
                dist.barrier(old)

    job.run(flap, seconds=2 * SECONDS)


def test_a_new_group_waits_until_the_other_side_has_heard_that_the_link_failed(fresh):
    job = fresh(on_hosts(0, 1))
    hosts = job.hosts
    hosts[0].shell("echo 1 > /proc/sys/net/ipv4/tcp_retries2")

    @job.run
    def _(rank, size):
        check_usable()
        meet("worked")
        if rank == 0:
            hosts[1].cut_off()
            with blames(1, "network"):
                dist.barrier()
            # A new connection now takes a second, until its SYN is sent again.
            hosts[0].nft(
                "add table inet slow\n"
                "add chain inet slow out { type filter hook output priority 0; }\n"
                "add rule inet slow out tcp flags == syn drop"
            )
            hosts[1].reconnect()
            threading.Timer(0.3, hosts[0].nft, ["delete table inet slow"]).start()
        meet("mended")
        check_usable(dist.new_group())


def test_a_rank_without_a_descriptor_for_a_new_peer_names_the_limit(fresh):
    def send_to_a_stranger(rank, size):
        check(Case("all_reduce", (3,)))
        meet("ready")
        if rank == 3:
            before = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (10, before[1]))
            with blames(3, "cannot reach rank 0", r"`ulimit -n` \(now 10\)", "fit in 512"):
                try:
                    dist.recv(torch.ones(1), 0)
                finally:
                    resource.setrlimit(resource.RLIMIT_NOFILE, before)
            reach("raised")
        else:
            wait_for("raised")
            with raises_naming(dist.DistBackendError, "rank 3", "ulimit -n"):
                dist.barrier()

    fresh(on_hosts(0, 1, 0, 1)).run(send_to_a_stranger, seconds=SECONDS)
