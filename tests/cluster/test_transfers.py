"""Long transfers between hosts, which UCX reads from the tensor and over TCP writes into it."""

import gc
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from harness.calls import Case, check, check_usable
from harness.hosts import INTERFACE
from harness.links import Link
from harness.placement import on_hosts
from harness.rank import meet, reach, wait_for

KIB, MIB = 1 << 10, 1 << 20


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as stat:  # noqa: PTH123
        return stat.read().rpartition(")")[2].split()[0] == "T"


def with_small_sockets(job):
    """A stopped rank's sockets then take less than one fragment."""
    for host in job.hosts:
        for name in ("tcp_rmem", "tcp_wmem"):
            host.shell(f"echo 4096 16384 16384 > /proc/sys/net/ipv4/{name}")
    return job


def test_a_failed_send_delivers_no_rewritten_bytes_and_keeps_its_memory_until_it_is_read(fresh):
    job = with_small_sockets(fresh(on_hosts(0, 1)))
    pids = job.pids

    def abort_while_ucx_reads(rank, size):
        for length in (257 * KIB, 512 * KIB, 768 * KIB, 8 * MIB):
            group = dist.new_group()
            check_usable(group)
            # So large that freeing it unmaps it.
            tensor = torch.full((64 * MIB,), rank + 1, dtype=torch.uint8)[:length]
            if rank == 1:
                work = dist.irecv(tensor, 0, group)
                os.kill(os.getpid(), signal.SIGSTOP)
                with pytest.raises(dist.DistBackendError, match=r"rank 0 .* aborted"):
                    work.wait()
            else:
                eventually(lambda: is_stopped(pids[1]))
                work = dist.isend(tensor, 1, group)
                time.sleep(0.1)
                group.abort()
                with pytest.raises(dist.DistBackendError, match="aborted"):
                    work.wait()
                tensor.fill_(99)
                storage = StorageWeakRef(tensor.untyped_storage())
                del tensor, work
                gc.collect()
                time.sleep(0.1)
                assert not storage.expired()
                os.kill(pids[1], signal.SIGCONT)
                eventually(storage.expired)
            check_usable()

    job.run(abort_while_ucx_reads)


@pytest.mark.parametrize("call", ["recv", "all_gather", "all_reduce"])
def test_an_abort_in_the_middle_of_a_transfer_ends_all_writes(fresh, call):
    job = fresh(on_hosts(0, 1))
    for host in job.hosts:
        Link(megabits=100).shape(host, INTERFACE)

    def abort_when_data_arrives(rank, size):
        group = dist.new_group()
        tensor = torch.zeros(8 * MIB) + (call == "all_reduce" or rank == 0)
        if call == "recv":
            work = (dist.irecv if rank else dist.isend)(tensor, 1 - rank, group)
        elif call == "all_gather":
            work = dist.all_gather(list(tensor.chunk(2)), torch.ones(4 * MIB), group, True)
        else:
            work = dist.all_reduce(tensor, group=group, async_op=True)
        if rank == 1:
            filled = 2 if call == "all_reduce" else 1
            watched = tensor if call == "all_reduce" else tensor[: 4 * MIB]
            eventually(lambda: (watched[::4096] == filled).any())
            group.abort()
        with pytest.raises(dist.DistBackendError, match=r"rank 1 .* aborted"):
            work.wait()
        tensor.fill_(-1)
        # It queues behind all that the aborted call has left on the link.
        check_usable()
        meet("drained")
        assert (tensor == -1).all()

    job.run(abort_when_data_arrives)


def test_only_the_head_of_a_message_travels_before_its_receive(fresh):
    job = fresh(on_hosts(0, 1))
    sender = job.hosts[0]

    def send_early(rank, size):
        tensors = [torch.full((32 * MIB,), tag * (1 - rank), dtype=torch.uint8) for tag in (1, 2)]
        if rank == 0:
            before = sender.bytes_sent()
            works = [dist.isend(tensor, 1, tag=tag) for tag, tensor in enumerate(tensors)]
            eventually(lambda: sender.bytes_sent() - before >= 4 * MIB)
            time.sleep(0.2)
            assert sender.bytes_sent() - before < 5 * MIB
            assert not any(work.is_completed() for work in works)
            reach("offered")
            for work in works:
                work.wait()
        else:
            wait_for("offered")
            for tag in (1, 0):
                dist.recv(tensors[tag], 0, tag=tag)
                assert (tensors[tag] == tag + 1).all()

    job.run(send_early)


def exchange_at_random(rank, size):
    """Messages whose lengths lie around every limit, received in any order, some wrongly."""
    limits = (64 * KIB, 256 * KIB, 512 * KIB, 4 * MIB, 4 * MIB + 256 * KIB, 8 * MIB)
    rng = random.Random(7)
    values = torch.randint(256, (9 * MIB,), generator=torch.manual_seed(7), dtype=torch.uint8)
    for _ in range(12):
        messages = [
            (tag, rng.randrange(2), values[tag:][: rng.choice(limits) + rng.randint(-1, 1)])
            for tag in range(rng.randint(1, 4))
        ]
        works = [dist.isend(data, 1 - rank, tag=tag) for tag, by, data in messages if by == rank]
        rng.shuffle(messages)
        for tag, by, data in messages:
            is_wrong = rng.random() < 0.25
            received = torch.zeros(len(data) + is_wrong, dtype=torch.uint8)
            if by != rank and is_wrong:
                with pytest.raises(dist.DistBackendError, match=f"sent {len(data)} bytes"):
                    dist.recv(received, by, tag=tag)
            elif by != rank:
                dist.recv(received, by, tag=tag)
                assert torch.equal(received, data)
        for work in works:
            work.wait()
    for name in ("all_reduce", "all_gather", "broadcast"):
        check(Case(name, (3 * MIB + 1,)))


@pytest.mark.parametrize(
    "settings",
    [{}, {"UCX_TCP_TX_SEG_SIZE": "8k", "UCX_TCP_RX_SEG_SIZE": "8k"}, {"UCX_RNDV_THRESH": "1k"}],
    ids=["default", "small-segments", "rendezvous"],
)
def test_long_messages_arrive_whole_in_any_order(fresh, settings):
    fresh(on_hosts(0, 1), **settings).run(exchange_at_random)
