"""The restrictions that containers and shared hosts bring.

Every job here runs in namespaces of its own, so nothing on the machine is changed or reached.
"""

import ctypes
import errno
import os
import platform
import re
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_rs
from harness.calls import Case, check, check_usable
from harness.errors import blames
from harness.placement import ENGINES, on_hosts
from harness.process import in_forked_child, tcp_store
from harness.rank import join_world, meet, reach, wait_for
from ucc_rs._loader import load_shim

NOBODY = 65534
CLONE_NEWPID = 0x20000000

in_containers = pytest.mark.parametrize(
    "placement",
    [on_hosts(*hosts, engine=engine) for hosts in [(0, 0, 0), (0, 1, 0)] for engine in ENGINES],
    ids=lambda placement: placement.name,
)


def communicate():
    for operation in ("all_reduce", "all_to_all", "broadcast", "send_recv"):
        for count in (5, 1 << 18):
            check(Case(operation, shape=(count,)))
    dist.barrier()


def become(user):
    """The shim is loaded first, as this user may not be able to read the cache."""
    load_shim()
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    # As after an exec. Otherwise the files in /proc/self stay root's.
    assert ctypes.CDLL(None).prctl(4, 1, 0, 0, 0) == 0


DEV_SHM = {
    "tiny": "mount -t tmpfs -o size=4k tmpfs /dev/shm",
    "missing": "mount -t tmpfs tmpfs /dev; mknod /dev/null c 1 3; mknod /dev/urandom c 1 9",
}


@in_containers
@pytest.mark.parametrize("dev_shm", DEV_SHM)
def test_dev_shm_is_not_needed(fresh, placement, dev_shm):
    job = fresh(placement)
    for host in job.hosts:
        host.shell(DEV_SHM[dev_shm])

    def body(rank, size):
        assert not Path("/dev/shm").exists() or os.statvfs("/dev/shm").f_blocks == 1
        communicate()

    job.run(body)


def deny_reading_other_processes():
    """A seccomp filter like Docker's, which answers process_vm_readv and _writev with EPERM."""
    read, write = {"x86_64": (310, 311), "aarch64": (270, 271)}[platform.machine()]
    load_number, jump_if_equal, answer, allow, fail = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
    rules = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, read),
        (jump_if_equal, 1, 0, write),
        (answer, 0, 0, allow),
        (answer, 0, 0, fail | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    libc, set_seccomp, mode_filter = ctypes.CDLL(None, use_errno=True), 22, 2
    assert libc.prctl(set_seccomp, mode_filter, program, 0, 0) == 0
    assert libc.process_vm_readv(os.getpid(), None, 0, None, 0, 0) == -1
    assert ctypes.get_errno() == errno.EPERM


@in_containers
def test_process_vm_readv_is_not_needed(fresh, placement):
    def body(rank, size):
        deny_reading_other_processes()
        join_world()
        communicate()

    fresh(placement, join=False).run(body)


@in_containers
def test_ranks_in_separate_pid_namespaces_share_memory_and_notice_a_death(fresh, placement):
    def body(rank, size):
        def as_pid_1():
            assert os.getpid() == 1
            join_world()
            communicate()
            # libucc cannot tell apart two processes of one kernel that have the same pid.
            assert ucc_rs.describe()["engine"] == "native"
            assert rank != 0 or ucc_rs.describe()["peers"][-1]["route"] == "shm"
            meet("communicated")
            if rank != 2:
                with blames(2):
                    dist.barrier()

        def in_new_namespace():
            assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
            in_forked_child(as_pid_1)

        load_shim()
        in_forked_child(in_new_namespace)

    fresh(placement, join=False).run(body)


def test_a_rank_in_a_container_shares_memory_with_one_on_its_host(fresh):
    def body(rank, size):
        def work():
            join_world()
            communicate()
            assert [peer["route"] for peer in ucc_rs.describe()["peers"]] == ["shm"]

        def in_new_namespace():
            assert ctypes.CDLL(None).unshare(CLONE_NEWPID) == 0
            in_forked_child(work)

        load_shim()
        in_forked_child(in_new_namespace if rank == 1 else work)

    fresh(on_hosts(0, 0), join=False).run(body)


@in_containers
def test_root_is_not_needed(fresh, placement):
    job = fresh(placement, join=False)
    address = job.hosts[0].address

    def body(rank, size):
        # As root, this loads the modules and libraries that may lie in root's home.
        store = tcp_store(rank, address)
        join_world(store=store)
        communicate()
        dist.destroy_process_group()
        become(NOBODY)
        join_world(store=store)
        communicate()

    job.run(body)


def test_two_jobs_on_one_host_keep_apart(fresh):
    def start(job, value):
        def body(rank, size):
            for _ in range(300):
                total = torch.full((1000,), value)
                dist.all_reduce(total)
                assert total.eq(size * value).all()
            lines = Path("/proc/self/maps").read_text().splitlines()
            return {line.split()[4] for line in lines if "memfd:ucc_rs" in line}

        return job.run(body)

    jobs = [fresh(2), fresh(2)]
    assert len({pid for job in jobs for pid in job.pids}) == 4
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(start, jobs, [1, 1000])
    assert first[0] == first[1] and second[0] == second[1]
    assert first[0] and first[0].isdisjoint(second[0])


def listening_sockets():
    """The names of the backend's sockets in this thread's network namespace."""
    return set(re.findall(r"@(ucc_rs/\w+)", Path("/proc/thread-self/net/unix").read_text()))


def assert_turned_away(name, packet):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
        caller.connect("\0" + name)
        # A silent caller that passes the check of its user is kept for ten seconds.
        caller.settimeout(5)
        if packet:
            caller.send(packet)
        assert socket.recv_fds(caller, 1024, 1)[:2] == (b"", [])


def test_a_caller_of_another_user_or_without_the_token_is_turned_away(fresh):
    def body(rank, size):
        def as_another_user():
            become(NOBODY)
            for name in names:
                assert_turned_away(name, None)

        check_usable()
        names = listening_sockets()
        assert len(names) == size
        if rank == 0:
            hello_with_a_wrong_token, segment_notice = bytes([1, 7, 7]), bytes([2, 0, 1, 0])
            for name in names:
                assert_turned_away(name, hello_with_a_wrong_token)
                assert_turned_away(name, segment_notice)
            in_forked_child(as_another_user)
            reach("called")
        wait_for("called")
        # Nor is there a descriptor left by which to open the memory.
        links = [path.readlink() for path in Path("/proc/self/fd").iterdir() if path.exists()]
        assert not any("memfd:ucc_rs" in str(link) for link in links)
        check_usable()

    fresh(on_hosts(0, 0)).run(body)


@in_containers
def test_nothing_is_left_after_sigkill(fresh, placement, tmp_path):
    job = fresh(placement, TMPDIR=str(tmp_path))
    script = "ls -A /dev/shm; tail -qn+2 /proc/sysvipc/shm; grep -o '@.*' /proc/net/unix || true"

    def body(rank, size):
        communicate()
        assert listening_sockets()
        meet("communicated")
        os.kill(os.getpid(), signal.SIGKILL)

    before = [host.shell(script) for host in job.hosts]
    job.run(body, dying=range(3))
    assert [host.shell(script) for host in job.hosts] == before
    assert not list(tmp_path.iterdir())
