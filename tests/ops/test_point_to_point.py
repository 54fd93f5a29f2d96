"""How messages are matched, and when a send has to wait."""

import gc
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from harness.calls import check_usable
from harness.errors import raises_naming
from harness.rank import meet, reach, subgroup, wait_for

EAGER_BYTES = 64 * 1024
CREDIT_BYTES = 256 * 1024
UNRECEIVED_LIMIT_BYTES = 320 * 1024
HEADER_BYTES = 64

# Element counts of int32 messages that are sent eagerly, and that wait for their receive.
small_and_large = pytest.mark.parametrize("count", [3, 100_003])


def message(label, count):
    return torch.arange(count, dtype=torch.int32) + 7 * label


def assert_receives(label, count, source, tag=0, group=None):
    received = torch.empty(count, dtype=torch.int32)
    assert dist.recv(received, source, group, tag) == source
    assert torch.equal(received, message(label, count))


def wait_all(works):
    for work in works:
        work.wait()


@pytest.mark.ranks(2)
@small_and_large
def test_tags_of_the_whole_int_range_match_out_of_order(world, count):
    # Pairs that collide if a tag is cut to 15, 16 or 24 bits.
    tags = [0, 1, 2**15, 2**15 + 1, 2**16, 2**24, 2**30, 2**31 - 1]

    @world.run
    def _(rank, size):
        if rank == 0:
            wait_all([dist.isend(message(i, count), 1, tag=tag) for i, tag in enumerate(tags)])
        else:
            for label, tag in reversed(list(enumerate(tags))):
                assert_receives(label, count, 0, tag)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("first", [0, 1], ids=["sends_first", "receives_first"])
def test_messages_of_one_peer_and_tag_keep_their_order(world, first):
    counts = [5, 5, 100_003, 5, 100_003, 100_003, 0, 16_384, 16_385] * 12

    @world.run
    def _(rank, size):
        sent = [message(label, count) for label, count in enumerate(counts)]
        tensors = sent if rank == 0 else [torch.zeros_like(tensor) for tensor in sent]
        if rank != first:
            wait_for("posted")
        post = dist.isend if rank == 0 else dist.irecv
        works = [post(tensor, 1 - rank, tag=4) for tensor in tensors]
        reach("posted")
        wait_all(reversed(works))
        assert all(map(torch.equal, tensors, sent))


@pytest.mark.ranks(2, 4, 7)
@small_and_large
def test_a_receive_from_any_source_reports_the_sender(world, count):
    @world.run
    def _(rank, size):
        if rank != 0:
            dist.send(message(rank, count), 0, tag=9)
            return
        senders = []
        for turn in range(size - 1):
            received = torch.empty(count, dtype=torch.int32)
            if turn % 2:
                work = dist.irecv(received, tag=9)
                work.wait()
                senders.append(work._source_rank())
            else:
                senders.append(dist.recv(received, tag=9))
            assert torch.equal(received, message(senders[-1], count))
        assert sorted(senders) == list(range(1, size))


@pytest.mark.ranks(4)
def test_any_source_in_a_subgroup_reports_the_global_rank(world):
    @world.run
    def _(rank, size):
        group = subgroup(1, 3)
        if rank == 3:
            dist.send(message(1, 4), 1, group)
        elif rank == 1:
            assert dist.recv(message(0, 4), group=group) == 3


@pytest.mark.ranks(2)
def test_groups_do_not_take_each_others_messages(world):
    @world.run
    def _(rank, size):
        group = subgroup(0, 1)
        if rank == 0:
            wait_all([dist.isend(message(1, 4), 1), dist.isend(message(2, 4), 1, group)])
        else:
            assert_receives(2, 4, 0, group=group)
            assert_receives(1, 4, 0)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("count", [3, 1_000_003])
def test_isend_to_oneself(world, count):
    @world.run
    def _(rank, size):
        first, second = torch.zeros(2, count, dtype=torch.int32)
        works = [dist.isend(message(1, count), rank), dist.irecv(first, rank)]
        works += [dist.irecv(second, rank), dist.isend(message(2, count), rank)]
        wait_all(works)
        assert torch.equal(first, message(1, count))
        assert torch.equal(second, message(2, count))


@small_and_large
def test_only_the_two_ranks_take_part(fresh, count):
    def exchange(rank, size):
        if rank == 1:
            dist.send(message(1, count), 2)
        elif rank == 2:
            assert_receives(1, count, 1)
            reach("received")
        wait_for("received")
        check_usable()

    # Fresh ranks, because the first message between two ranks also sets up their channel.
    fresh(3).run(exchange)


@pytest.mark.ranks(2)
@small_and_large
def test_messages_and_collectives_do_not_block_each_other(world, count):
    @world.run
    def _(rank, size):
        if rank == 0:
            barrier = dist.barrier(async_op=True)
            dist.send(message(1, count), 1)
            barrier.wait()
            send = dist.isend(message(2, count), 1)
            check_usable()
            send.wait()
        else:
            assert_receives(1, count, 0)
            dist.barrier()
            check_usable()
            assert_receives(2, count, 0)


@pytest.mark.parametrize("size_in_bytes", [0, 4, 1000, EAGER_BYTES])
def test_blocking_sends_do_not_wait_within_the_credit_but_do_beyond_it(fresh, size_in_bytes):
    count = size_in_bytes // 4
    within = CREDIT_BYTES // (size_in_bytes + HEADER_BYTES)
    beyond = UNRECEIVED_LIMIT_BYTES // (size_in_bytes + HEADER_BYTES) + 1

    def exchange(rank, size):
        if rank == 0:
            for label in range(within):
                dist.send(message(label, count), 1)
            rest = [dist.isend(message(label, count), 1) for label in range(within, beyond)]
            time.sleep(0.1)
            assert not rest[-1].is_completed()
            reach("sent")
            wait_all(rest)
        else:
            wait_for("sent")
            for label in range(beyond):
                assert_receives(label, count, 0)

    fresh(2).run(exchange)


@pytest.mark.ranks(2)
def test_receiving_gives_the_credit_back(world):
    @world.run
    def _(rank, size):
        for label in range(20):
            if rank == 0:
                dist.send(message(label, EAGER_BYTES // 4), 1)
            meet(f"sent-{label}")
            if rank == 1:
                assert_receives(label, EAGER_BYTES // 4, 0)
            dist.barrier()


def test_messages_that_nobody_asked_for_use_bounded_memory(fresh):
    count, messages = EAGER_BYTES // 4, 2000

    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def flood(rank, size):
        check_usable()
        before = resident_bytes()
        meet("measured")
        tensor = message(1, count)
        if rank == 0:
            works = [dist.isend(tensor, 1, tag=1) for _ in range(messages)]
            dist.send(tensor, 1, tag=2)
        else:
            assert_receives(1, count, 0, tag=2)
        assert resident_bytes() - before < messages * EAGER_BYTES / 4
        if rank == 0:
            wait_all(works)
        else:
            for _ in range(messages):
                assert_receives(1, count, 0, tag=1)

    fresh(2).run(flood)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("count", [1, 16_384, 16_385, 2_000_003])
def test_crossed_isends_do_not_deadlock(world, count):
    @world.run
    def _(rank, size):
        peers = [peer for peer in range(size) if peer != rank] * 5
        tensor = message(rank, count)
        sends = [dist.isend(tensor, peer) for peer in peers]
        for peer in peers:
            assert_receives(peer, count, peer)
        wait_all(sends)


@pytest.mark.ranks(2)
@small_and_large
def test_a_dropped_isend_still_arrives(world, count):
    @world.run
    def _(rank, size):
        if rank == 0:
            dist.isend(message(1, count), 1)
            gc.collect()
            # These would take over the message's memory, had it been freed.
            litter = [message(2, count) for _ in range(8)]
            reach("dropped")
            wait_for("received")
            del litter
        else:
            wait_for("dropped")
            assert_receives(1, count, 0)
            reach("received")


@small_and_large
@pytest.mark.parametrize("difference", [-1, 1])
def test_a_receive_of_the_wrong_size_gives_both_sizes(fresh, count, difference):
    def exchange(rank, size):
        if rank == 0:
            dist.isend(message(1, count), 1)
            wait_for("refused")
            return
        memory = torch.full((count + 64,), -1, dtype=torch.int32)
        sizes = [f"{n}|{4 * n}" for n in (count, count + difference)]
        with raises_naming(dist.DistBackendError, "rank 0", *sizes):
            dist.recv(memory[: count + difference], 0)
        assert memory[count + difference :].eq(-1).all()
        reach("refused")

    fresh(2).run(exchange)
