"""Exiting, forking, idling, and making groups over and over."""

import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness.calls import Case, check, check_usable
from harness.errors import blames, raises_naming
from harness.paths import TESTS
from harness.process import descriptors, everywhere, in_forked_child, shared_mappings, threads
from harness.rank import has_reached, join_world, meet, reach, wait_for

ENDINGS = {
    "idle": 0,
    "work_in_flight": 0,
    "callback_pending": 0,
    "daemon_thread_waiting": 0,
    "exit_3": 3,
    "exception": 1,
    "ctrl_c": -signal.SIGINT,
}


@pytest.mark.slow
@pytest.mark.alone
@everywhere(2)
def test_a_script_that_never_destroys_its_group_exits_promptly(fresh, placement, tmp_path):
    hosts = [vars(host) for host in fresh(placement, join=False).hosts]
    script = Path(__file__).with_name("exiting_ranks.py")
    result = subprocess.run(
        [sys.executable, script, json.dumps(hosts), tmp_path, *ENDINGS],
        env={**os.environ, "PYTHONPATH": str(TESTS), "UCC_RS_ENGINE": placement.engine},
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    reports = json.loads(result.stdout.splitlines()[-1])
    statuses = {ending: report["statuses"] for ending, report in reports.items()}
    assert statuses == {ending: [status, 0] for ending, status in ENDINGS.items()}, result.stderr
    # Far below the group's timeout, which is what a wait for the peer would take.
    assert max(report["seconds"] for report in reports.values()) < 20


@everywhere(2)
def test_data_loader_workers_do_not_disturb_the_group(fresh, placement):
    def body(rank, size):
        for _ in range(2):
            pending = torch.ones(1 << 20)
            work = dist.all_reduce(pending, async_op=True)
            loader = DataLoader(range(8), 2, num_workers=2, multiprocessing_context="fork")
            for number, batch in enumerate(loader):
                dist.all_reduce(batch)
                assert batch.tolist() == [4 * number, 4 * number + 2]
            work.wait()
            assert pending.eq(2).all()

    fresh(placement).run(body)


@pytest.mark.deadline
@everywhere(3)
def test_a_forked_child_does_not_hide_its_parents_death_from_its_host(fresh, placement):
    def body(rank, size):
        check_usable()
        meet("started")
        if rank == 2:
            if os.fork() == 0:
                deadline = time.monotonic() + 20
                while not has_reached("noticed") and time.monotonic() < deadline:
                    time.sleep(0.01)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        with blames(2):
            dist.barrier()
        if rank == 0:
            reach("noticed")

    fresh(placement).run(body, dying=[2], seconds=10)


@everywhere(2)
def test_calls_in_a_forked_child_raise_and_leave_the_parent_alone(fresh, placement):
    def body(rank, size):
        def child():
            for call in (dist.barrier, lambda: dist.send(total, 1), work.wait):
                with raises_naming(dist.DistBackendError, "forked"):
                    call()
            dist.destroy_process_group()

        total = torch.ones(4)
        if rank == 1:
            wait_for("forked")
        work = dist.all_reduce(total, async_op=True)
        if rank == 0:
            in_forked_child(child)
            reach("forked")
        work.wait()
        assert total.eq(2).all()
        check_usable()

    fresh(placement).run(body)


def open_resources():
    gc.collect()
    return descriptors(), threads(), shared_mappings()


@pytest.mark.slow
@everywhere(3)
def test_hundreds_of_groups_leave_nothing_behind(fresh, placement):
    def body(rank, size):
        def cycle():
            group, total = dist.new_group(), torch.ones(20_000)
            dist.all_reduce(total, group=group)
            assert total.eq(size).all()
            check(Case("send_recv"), group)
            dist.destroy_process_group(group)

        def settled():
            # The threads that complete futures stay for two seconds.
            time.sleep(2.5)
            return open_resources(), len(Path("/proc/self/maps").read_text().splitlines())

        # Connections between processes are made once, and serve every later group.
        cycle()
        before, mappings = settled()
        for _ in range(500 if placement.is_one_host else 100):
            cycle()
        after, mappings_after = settled()
        meet("counted")
        assert after == before
        # The allocator may have grown, but not with the number of groups.
        assert mappings_after < mappings + 25

    fresh(placement).run(body, seconds=240)


def test_the_last_group_takes_the_sockets_and_threads_with_it(fresh):
    def body(rank, size):
        before = open_resources()
        join_world()
        check(Case("all_reduce"), style="future")
        assert open_resources() != before
        dist.destroy_process_group()
        assert open_resources() == before

    fresh(2, join=False).run(body)


@pytest.mark.slow
@pytest.mark.deadline
@everywhere(3)
def test_a_waiting_rank_uses_under_2_percent_of_a_core(fresh, placement):
    def body(rank, size):
        check(Case("all_reduce", shape=(1 << 18,)))
        check(Case("send_recv"))
        tensor = torch.ones(1 << 18)
        waits = [
            lambda: dist.all_reduce(tensor),
            lambda: dist.recv(tensor, 2) if rank < 2 else [dist.send(tensor, to) for to in (0, 1)],
        ]
        for wait in waits:
            if rank == 2:
                time.sleep(3)
            wall, cpu = time.monotonic(), time.process_time()
            wait()
            wall, cpu = time.monotonic() - wall, time.process_time() - cpu
            assert rank == 2 or cpu < 0.02 * wall, f"{cpu} s of CPU in {wall} s"

    fresh(placement).run(body)


def surroundings():
    """As the C library has them: Python's own copies would not show a library's changes."""
    libc = ctypes.CDLL(None)
    handlers = {}
    for number in signal.valid_signals():
        action = (ctypes.c_uint64 * 32)()
        libc.sigaction(number, None, action)
        handlers[number] = action[0]
    environ, variables = ctypes.POINTER(ctypes.c_char_p).in_dll(libc, "environ"), set()
    while (variable := environ[len(variables)]) is not None:
        variables.add(variable)
    return (
        handlers,
        variables,
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        os.sched_getaffinity(0),
    )


@everywhere(2)
def test_signal_handlers_and_the_environment_stay_as_they_were(fresh, placement):
    def body(rank, size):
        signal.signal(signal.SIGHUP, lambda *_: None)
        before = surroundings()
        join_world()
        check(Case("all_reduce", shape=(1 << 18,)), style="future")
        assert surroundings() == before
        dist.destroy_process_group()
        assert surroundings() == before

    fresh(placement, join=False).run(body)


@pytest.mark.slow
def test_an_exit_handler_registered_before_the_group_can_still_use_it():
    script = """
import atexit, torch, torch.distributed as dist

@atexit.register
def handler():
    total = torch.ones(1)
    dist.all_reduce(total)
    print(total.item())

import ucc_rs
dist.init_process_group("ucc_rs", store=dist.HashStore(), rank=0, world_size=1)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "1.0\n"), done.stderr
