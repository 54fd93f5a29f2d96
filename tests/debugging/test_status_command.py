"""`ucc-rs status`, on ranks that have hosts of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness.commands import UCC_RS, refusal, run
from harness.hosts import Network
from harness.needs import need_hosts
from harness.placement import on_hosts
from harness.process import in_forked_child, stop
from harness.rank import hold_gil_until, join_world, reach, wait_for
from harness.status import hung_job, status, status_json
from ucc_rs import _native

pytestmark = pytest.mark.deadline


def test_with_no_job_it_says_so_and_never_imports_pytorch():
    need_hosts()
    with Network(1) as network:
        [host] = network.hosts
        assert status_json(host) == {"version": 1, "jobs": [], "unanswered": []}
        result = run(*host.command(sys.executable, "-X", "importtime", "-m", "ucc_rs", "status"))
    assert result.stdout == "This user has no ucc_rs job on this host.\n"
    imported = [line.split("|")[-1].strip() for line in result.stderr.splitlines()]
    assert "ucc_rs._cli" in imported and "torch" not in imported


@pytest.mark.parametrize("pause", ["0", "-1", "nan", "1e300", "soon"])
def test_a_bad_pause_is_refused(pause):
    line = refusal("status", f"--watch={pause}", status=2)
    assert line.endswith(f"{pause!r} is not a number of seconds from 0 to 86400")


def test_it_answers_while_one_rank_is_stopped_and_another_holds_the_gil(fresh):
    job = fresh(on_hosts(0, 0, 1, 1, 1))
    pids = job.pids

    def body(rank, size):
        if rank == 0:
            stop(pids[2])
            seen = hung_job(None, "--stacks", waiting=1)
            os.kill(pids[2], signal.SIGCONT)
            reach("looked")
        elif rank == 3:
            hold_gil_until("looked")
        elif rank != 1:
            wait_for("looked")
        dist.barrier()
        return seen if rank == 0 else None

    seen = job.run(body)[0]
    assert [(cause["kind"], cause["ranks"]) for cause in seen["causes"]] == [
        ("silent", [2]),
        ("late", [0, 3, 4]),
    ]
    stacks = [rank["stack"] for rank in seen["ranks"]]
    assert stacks[1:3] == [None, None] and "in hung_job" in stacks[0] and "in wait_for" in stacks[4]
    assert stacks[3].startswith("No stack: it could not get the GIL within 1 s")


def test_a_stopped_rank_that_is_alone_on_its_host_is_listed_by_its_pid(fresh):
    job = fresh(on_hosts(0, 1))
    stop(job.pids[1])
    assert status(job.hosts[1]).startswith(f"pid {job.pids[1]} gave no answer: it is stopped")
    assert f"no answer came from rank 1 (host node1, pid {job.pids[1]})" in status(job.hosts[0])
    os.kill(job.pids[1], signal.SIGCONT)
    job.run(lambda rank, size: dist.barrier())


def test_a_dead_rank_and_the_failed_group_are_shown(fresh):
    def body(rank, size):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError):
            dist.barrier()
        return status(None)

    text = fresh(on_hosts(0, 0)).run(body, dying=[1])[0]
    assert "  failed: rank 1 (host node0" in text and "has died" in text
    assert 'Verdict: group "default_pg" has failed: rank 1 (host node0' in text


def test_two_jobs_on_one_host_are_told_apart(fresh, tmp_path):
    def body(rank, size):
        store = dist.FileStore(str(tmp_path / f"store-{rank % 2}"), 2)
        dist.init_process_group("ucc_rs", store=store, rank=rank // 2, world_size=2)

    job = fresh(on_hosts(0, 0, 0, 0), join=False)
    job.run(body, seconds=240)
    seen = [[rank["pid"] for rank in each["ranks"]] for each in status_json(job.hosts[0])["jobs"]]
    assert sorted(seen) == sorted([job.pids[::2], job.pids[1::2]])


@pytest.mark.parametrize("late", [0, 3])
def test_it_names_the_rank_that_the_first_group_waits_for(fresh, late):
    def body(rank, size):
        verdict = hung_job(None, waiting=2)["verdict"] if rank == late else None
        join_world()
        return verdict

    hosts = (0, 1, 0, 0) if late else (0, 0, 1, 0)
    assert fresh(on_hosts(*hosts), join=False).run(body, seconds=240)[late] == (
        f'rank {late} has not arrived for forming group "default_pg", and 2 ranks wait for it'
    )


def test_another_user_learns_nothing_and_no_port_is_open(fresh):
    job = fresh(on_hosts(0, 0))

    def as_another_user():
        os.setgid(4321)
        os.setuid(4321)
        assert json.loads(_native.host_status(True)) == {"version": 1, "jobs": [], "unanswered": []}
        table = Path("/proc/net/unix").read_text()
        names = {word for word in table.split() if word.startswith("@ucc_rs/")}
        assert len(names) == 2
        for name in names:
            assert request_for_own_report(name) == b""

    def request_for_own_report(name):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            client.connect("\0" + name[1:])
            try:
                client.send(bytes([4, 2, 1, 0]))
                return client.recv(1 << 16)
            except ConnectionError:
                return b""

    def body(rank, size):
        in_forked_child(as_another_user)
        table = Path("/proc/net/unix").read_text()
        name = next(word for word in table.split() if word.startswith("@ucc_rs/"))
        assert b"default_pg" in request_for_own_report(name)

    job.run(body)
    assert len(status_json(job.hosts[0])["jobs"]) == 1
    assert job.hosts[0].shell("ss -Htuln") == ""


@pytest.mark.alone
def test_watching_a_busy_job_changes_none_of_its_results(fresh):
    def body(rank, size):
        words = [UCC_RS, "status", "--json", "--stacks", "--watch", "0.01"]
        if rank == 0:
            # A job in the background would pass on that it ignores the signal.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            watcher = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
            os.set_blocking(watcher.stdout.fileno(), False)
        text = ""
        while True:
            text += (watcher.stdout.buffer.read() or b"").decode() if rank == 0 else ""
            values = torch.tensor([rank + 1, text.count("\n")])
            dist.all_reduce(values)
            assert values[0] == 10
            if values[1] >= 50:
                break
        if rank == 0:
            watcher.send_signal(signal.SIGINT)
            os.set_blocking(watcher.stdout.fileno(), True)
            watcher.stdout.read()
            assert watcher.wait() == 128 + signal.SIGINT
        return text.splitlines()[:50]

    looks = [json.loads(line)["jobs"] for line in fresh(on_hosts(0, 1, 0, 1)).run(body)[0]]
    last_calls = [job["groups"][0]["members"][3]["last_call"] for [job] in looks]
    numbers = [int(call.partition("#")[2]) for call in last_calls]
    assert numbers == sorted(numbers) and numbers[0] < numbers[-1]


def test_a_groups_name_stays_text(fresh):
    name = 'a"\x1b[2J\nb'
    job = fresh(on_hosts(0))
    job.run(lambda rank, size: dist.new_group(group_desc=name) and None)
    assert r'group "a\"\u001b[2J\nb": rank 0 on node0' in status(job.hosts[0]).splitlines()
    assert name in [group["name"] for group in status_json(job.hosts[0])["jobs"][0]["groups"]]
