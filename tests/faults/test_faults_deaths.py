"""A rank that dies is named by all that depend on it. One that finished and left is no fault.

Every run ends long before its group's timeout would, so only the death can explain an error.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.placement import ENGINES, on_hosts, one_host
from harness.rank import join_world, meet, open_store, reach, wait_for

pytestmark = pytest.mark.deadline

SECONDS = 25


def placed(*placements):
    def name(placement):
        return f"one-host-{placement.engine}" if placement.is_one_host else placement.name

    return pytest.mark.parametrize("placement", placements, ids=name)


# Ranks 0 and 1 lead their hosts.
TWO_HOSTS = [on_hosts(0, 1, 0, 1, engine=engine) for engine in ENGINES]
everywhere = placed(*(one_host(4, UCC_RS_ENGINE=engine) for engine in ENGINES), *TWO_HOSTS)
# Messages take the same way under both engines.
near_and_far = placed(one_host(4), on_hosts(0, 1, 2, 3))
both_engines = pytest.mark.parametrize("engine", ENGINES)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_until_gone(pid):
    while True:
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return
        time.sleep(0.01)


@everywhere
@pytest.mark.parametrize("victim", [1, 3])
@pytest.mark.parametrize("moment", ["before_any_call", "while_others_wait", "in_traffic"])
def test_every_rank_names_the_one_that_was_killed(fresh, placement, victim, moment):
    def lose_a_rank(rank, size):
        if moment != "before_any_call":
            check(Case("all_reduce", (300_000,)))
        meet("ready")
        if rank == victim:
            threading.Timer(0 if moment == "before_any_call" else 0.2, die).start()
            if moment != "in_traffic":
                time.sleep(SECONDS)
        with blames(victim, "died", f"pid {pids[victim]}"):
            while True:
                check(Case("all_reduce", (300_000,)))
                check(Case("all_to_all_single", (50_000,)))

    job = fresh(placement)
    pids = job.pids
    job.run(lose_a_rank, seconds=SECONDS, dying=[victim])


@placed(one_host(4), TWO_HOSTS[1])
def test_a_crash_is_named_like_a_kill(fresh, placement):
    def crash(rank, size):
        check_usable()
        meet("ready")
        if rank == 3:
            ctypes.string_at(0)
        with blames(3, "died"):
            dist.barrier()

    fresh(placement).run(crash, seconds=SECONDS, dying=[3])


@both_engines
def test_a_whole_host_is_missed_by_hosts_that_never_talked_to_it(fresh, engine):
    def lose_host_2(rank, size):
        meet("ready")
        if rank in (2, 5):
            die()
        with raises_naming(dist.DistBackendError, "rank [25]", "node2", "died"):
            dist.recv(torch.ones(1))

        reach(f"raised-{rank}")
        wait_for(*(f"raised-{survivor}" for survivor in (0, 1, 3, 4, 6)))

    job = fresh(on_hosts(0, 1, 2, 3, 4, 2, 0, engine=engine))
    job.run(lose_host_2, seconds=SECONDS, dying=[2, 5])


@everywhere
def test_rank_0_is_named_although_the_store_died_with_it(fresh, placement):
    job = fresh(placement, join=False)
    address = "127.0.0.1" if placement.is_one_host else job.hosts[0].address

    def lose_rank_0(rank, size):
        if rank == 0:
            store = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
            open_store().set("port", str(store.port))
        else:
            store = dist.TCPStore(address, int(open_store().get("port")))
        join_world(store=store)
        meet("ready")
        if rank == 0:
            die()
        with blames(0, "died"):
            check_usable()
        dist.destroy_process_group()

    job.run(lose_rank_0, seconds=SECONDS, dying=[0])


@near_and_far
@pytest.mark.parametrize("groups", ["one_group", "a_group_per_link"])
@pytest.mark.parametrize("leaving", ["destroy", "exit"])
def test_the_first_cause_passes_along_a_chain(fresh, placement, groups, leaving):
    def wait_for_the_next(rank, size):
        links = [None if groups == "one_group" else dist.new_group([r, r + 1]) for r in range(3)]
        meet("ready")
        if rank == 3:
            time.sleep(0.2)
            die()
        with blames(3, "died"):
            dist.recv(torch.ones(1), rank + 1, links[rank])
        if leaving == "exit" and rank > 0:
            os._exit(1)
        dist.destroy_process_group()

    dying = [3] if leaving == "destroy" else [1, 2, 3]
    fresh(placement).run(wait_for_the_next, seconds=SECONDS, dying=dying)


@pytest.mark.parametrize("leaving", ["destroy", "exit"])
def test_the_first_cause_is_named_when_a_survivor_left_before_it_was_ever_called(fresh, leaving):
    job = fresh(on_hosts(0, 0, 1, 1, 1))
    pids = job.pids

    def call_too_late(rank, size):
        group = dist.new_group()
        meet("ready")
        if rank == 4:
            die()
        if rank == 3:
            with blames(4):
                dist.recv(torch.ones(1), 4, group)
            dist.destroy_process_group(group)
            reach("left")
            if leaving == "exit":
                os._exit(1)
        if rank == 1:
            wait_for("left")
            if leaving == "exit":
                wait_until_gone(pids[3])
            with blames(4, "died"):
                dist.recv(torch.ones(1), 3, group)

    job.run(call_too_late, seconds=SECONDS, dying=[4, 3] if leaving == "exit" else [4])


@near_and_far
def test_a_send_that_a_survivor_rejects_as_it_leaves_names_the_first_cause(fresh, placement):
    def send_to_a_survivor(rank, size):
        ours, theirs = dist.new_group([0, 1]), dist.new_group([1, 3])
        if rank == 0:
            work = dist.isend(torch.ones(300_000), 1, ours)
            dist.send(torch.ones(1), 1, ours, tag=1)
            with blames(3, "died", "Reported by rank 1"):
                work.wait()
            assert "rank 3" in ucc_rs.describe(ours)["error"]
        elif rank == 1:
            dist.recv(torch.ones(1), 0, ours, tag=1)
            reach("offered")
            with blames(3):
                dist.barrier(theirs)
            dist.destroy_process_group(ours)
        elif rank == 3:
            wait_for("offered")
            die()

    fresh(placement).run(send_to_a_survivor, seconds=SECONDS, dying=[3])


@everywhere
def test_groups_without_the_victim_go_on(fresh, placement):
    def lose_rank_1(rank, size):
        survivors = dist.new_group([0, 2, 3])
        check(Case("all_reduce", (300_000,)))
        meet("ready")
        if rank == 1:
            threading.Timer(0.1, die).start()
        with blames(1):
            while True:
                check(Case("all_reduce", (300_000,)))
        for operation in ("all_reduce", "all_to_all", "send_recv"):
            check(Case(operation, (300_000,)), survivors)
        assert ucc_rs.describe(survivors)["error"] is None

    fresh(placement).run(lose_rank_1, seconds=SECONDS, dying=[1])


@everywhere
def test_a_rank_that_exits_without_taking_part_is_named(fresh, placement):
    def skip_the_call(rank, size):
        if rank == 3:
            dist.destroy_process_group()
            return
        with blames(3, "without taking part"):
            check_usable()

    fresh(placement).run(skip_the_call, seconds=SECONDS)


@everywhere
@pytest.mark.parametrize("operation", ["broadcast", "reduce"])
def test_ranks_may_exit_as_soon_as_their_own_last_call_has_ended(fresh, placement, operation):
    def finish_and_exit(rank, size):
        check(Case(operation, (2_000_000,), root=2))
        dist.destroy_process_group()
        if rank != 2:
            os._exit(0)

    fresh(placement).run(finish_and_exit, seconds=SECONDS, dying=[0, 1, 3])


@near_and_far
def test_ranks_that_finished_and_exited_do_not_disturb_the_messages_of_others(fresh, placement):
    def leave_two(rank, size):
        check_usable()
        if rank in (0, 2):
            dist.destroy_process_group()
            os._exit(0)
        wait_until_gone(pids[0])
        wait_until_gone(pids[2])
        tensor = torch.full((300_000,), float(rank))
        if rank == 1:
            assert dist.recv(tensor) == 3
        else:
            # Longer than the report of a real fault takes to reach every rank.
            time.sleep(1.5)
            dist.send(tensor, 1)
        assert tensor.eq(3).all()

    job = fresh(placement)
    pids = job.pids
    job.run(leave_two, seconds=SECONDS, dying=[0, 2])


SENDER = """
import sys, torch, torch.distributed as dist, ucc_rs
dist.init_process_group("ucc_rs", init_method="file://" + sys.argv[1], rank=1, world_size=2)
for index in range(4):
    dist.send(torch.full((15_000,), float(index)), 0)
"""


@pytest.mark.slow
@placed(one_host(1), on_hosts(0, 1))
def test_completed_sends_survive_a_plain_exit_of_their_sender(fresh, placement, tmp_path):
    job = fresh(placement, join=False)
    command = [sys.executable, "-c", SENDER, str(tmp_path / "store")]
    if not placement.is_one_host:
        command = job.hosts[1].command(*command)

    def receive_afterwards(rank, size):
        if rank == 0:
            pid = os.posix_spawnp(command[0], command, os.environ)
            dist.init_process_group("ucc_rs", f"file://{tmp_path}/store", rank=0, world_size=2)
            assert os.waitpid(pid, 0)[1] == 0
            time.sleep(0.5)
            for index in range(4):
                dist.recv(tensor := torch.empty(15_000), 1)
                assert tensor.eq(index).all()
            with raises_naming(dist.DistBackendError, "rank 1", "exited"):
                dist.recv(tensor, 1)

    job.run(receive_afterwards, seconds=60)


@placed(one_host(2), on_hosts(0, 1))
def test_completed_sends_reach_a_receiver_that_was_stopped_until_the_sender_had_gone(
    fresh, placement
):
    def send_and_exit(rank, size):
        check_usable()
        meet("ready")
        if rank == 1:
            os.kill(pids[0], signal.SIGSTOP)
            for index in range(3):
                dist.send(torch.full((1000,), float(index)), 0)
            dist.destroy_process_group()
            os.kill(pids[0], signal.SIGCONT)
            os._exit(0)
        wait_until_gone(pids[1])
        for index in range(3):
            dist.recv(tensor := torch.empty(1000), 1)
            assert tensor.eq(index).all()

    job = fresh(placement)
    pids = job.pids
    job.run(send_and_exit, seconds=SECONDS, dying=[1])


def test_a_rank_whose_child_keeps_its_connections_open_is_named_as_dead(fresh):
    def die_before_the_child(rank, size):
        group = dist.new_group(timeout=timedelta(seconds=3))
        check_usable(group)
        if rank == 1:
            if os.fork() == 0:
                wait_for("raised")
                os._exit(0)
            die()
        try:
            with blames(1, "died"):
                dist.barrier(group)
        finally:
            reach("raised")

    fresh(on_hosts(0, 1)).run(die_before_the_child, seconds=SECONDS, dying=[1])
